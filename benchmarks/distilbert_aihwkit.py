"""aihwkit's side of `distilbert.py`. It reads a job from a file, and writes its results there."""

import json
import sys
import time
from pathlib import Path

import torch
import transformers
from aihwkit.nn.conversion import convert_to_analog
from aihwkit.simulator.configs import NoiseManagementType
from aihwkit.simulator.presets import StandardHWATrainingPreset

path = Path(sys.argv[1])
job = json.loads(path.read_text())
config = StandardHWATrainingPreset()
config.pre_post.input_range.enable = False
config.forward.noise_management = NoiseManagementType.ABS_MAX
config.forward.nm_thres = 0.0  # The preset's 1 would cap that scale, and clip the inputs.
found = {"logits": [], "seconds": []}

torch.manual_seed(0)
digital = transformers.AutoModelForSequenceClassification.from_pretrained(job["model"])
inputs = {name: torch.tensor(values) for name, values in job["inputs"].items()}
for _ in range(job["chips"]):
    model = convert_to_analog(digital, config).eval()
    start = time.perf_counter()
    model.program_analog_weights()
    model.drift_analog_weights(job["seconds"])
    found["seconds"].append(time.perf_counter() - start)
    with torch.no_grad():
        start = time.perf_counter()
        found["logits"].append(model(**inputs).logits.tolist())
print(f"aihwkit: a batch takes {time.perf_counter() - start:.2f} s")
path.write_text(json.dumps(found))
