"""Small, random models of Hugging Face's families, each with the keywords of a call."""

import torch
import transformers as hf

SIZES = {
    "vocab_size": 50,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
}
ENDS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}


def text(batch, length):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[0, -2:] = 0
    return {"input_ids": torch.randint(3, 50, (batch, length)), "attention_mask": mask}


def images(batch, length):
    return {"pixel_values": torch.randn(batch, 3, 16, 16)}


def translation(batch, length):
    return text(batch, length) | {"decoder_input_ids": text(batch, length - 1)["input_ids"]}


def speech(batch, length):
    tokens = text(batch, length)["input_ids"]
    return {"input_features": torch.randn(batch, 8, 20), "decoder_input_ids": tokens}


FAMILIES = {
    "distilbert": (
        hf.AutoModelForSequenceClassification,
        hf.DistilBertConfig(vocab_size=50, dim=16, n_layers=2, n_heads=2, hidden_dim=24),
        text,
    ),
    "bert": (hf.AutoModelForSequenceClassification, hf.BertConfig(**SIZES), text),
    "gpt2": (
        hf.AutoModelForCausalLM,
        hf.GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2, n_positions=32, **ENDS),
        text,
    ),
    "smollm2": (
        hf.AutoModelForCausalLM,
        hf.LlamaConfig(**SIZES, num_key_value_heads=1, tie_word_embeddings=True),
        text,
    ),
    "t5": (
        hf.AutoModelForSeq2SeqLM,
        hf.T5Config(vocab_size=50, d_model=16, d_kv=8, d_ff=24, num_layers=2, num_heads=2),
        translation,
    ),
    "vit": (
        hf.AutoModelForImageClassification,
        hf.ViTConfig(**SIZES, image_size=16, patch_size=4),
        images,
    ),
    "resnet": (
        hf.AutoModelForImageClassification,
        hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]),
        images,
    ),
    "whisper": (
        hf.AutoModelForSpeechSeq2Seq,
        hf.WhisperConfig(
            vocab_size=50, num_mel_bins=8, d_model=16, encoder_layers=1, decoder_layers=1,
            encoder_attention_heads=2, decoder_attention_heads=2, encoder_ffn_dim=24,
            decoder_ffn_dim=24, max_source_positions=10, max_target_positions=10,
            decoder_start_token_id=1, **ENDS,
        ),
        speech,
    ),
}  # fmt: skip


def built(family):
    """A model whose weights are large enough for every layer to show in its logits."""
    kind, config, _ = FAMILIES[family]
    torch.manual_seed(0)
    module = kind.from_config(config).eval()
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return module


def inputs(family, batch, length):
    return FAMILIES[family][2](batch, length)
