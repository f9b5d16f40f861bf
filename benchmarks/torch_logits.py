"""Store PyTorch's logits for the two example models. `pretrained_logits.py` runs this."""

import sys

import timm
import torch
import transformers
from safetensors.torch import save_file

torch.manual_seed(0)
images = torch.nn.functional.interpolate(torch.randn(4, 3, 28, 28), (224, 224), mode="bilinear")
tokens = torch.randint(50_257, (2, 128))
resnet = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True).eval()
gpt2 = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
with torch.no_grad():
    found = {
        "ResNet-18 inputs": images.permute(0, 2, 3, 1).contiguous(),
        "ResNet-18": resnet(images),
        "GPT-2 inputs": tokens.int(),
        "GPT-2": gpt2(tokens).logits,
    }
save_file(found, sys.argv[1])
