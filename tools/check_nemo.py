"""Load exports into NeMo Automodel's K3 class, and compare its logits with megak3's.

    python tools/check_nemo.py [SOURCE]

Needs nemo-automodel 0.7 and fla-core. Without a GPU, FLA's kernels run in Triton's interpreter.
"""

import os
import sys
import tempfile
from pathlib import Path

import torch

os.environ["TORCHDYNAMO_DISABLE"] = "1"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

import triton
from nemo_automodel.components.checkpoint.checkpointing import Checkpointer, CheckpointingConfig
from nemo_automodel.components.models.common import BackendConfig
from nemo_automodel.components.models.kimi_k3.config import KimiK3TextConfig
from nemo_automodel.components.models.kimi_k3.model import KimiK3ForCausalLM
from safetensors.torch import load_file

from megak3 import load_model
from megak3.hf import TargetName, export_hf

GOLDEN = Path(__file__).parent.parent / "tests" / "fixtures" / "golden"
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TOLERANCE = 5e-4


def load_in_nemo(folder: Path, target: TargetName, mxfp4: bool) -> KimiK3ForCausalLM:
    """Load twice: strictly through NeMo's name converter, then through its checkpointer over NaNs."""
    config = KimiK3TextConfig.from_pretrained(folder)
    config.dtype, config.kda_mode, config.kda_use_fused_gate = torch.float32, "fused_recurrent", False
    backend = BackendConfig(
        attn="sdpa", linear="torch", rms_norm="torch", experts="torch", dispatcher="torch"
    )
    with DEVICE:
        model = KimiK3ForCausalLM(config, backend=backend).float().eval()
    tensors = {name: x for file in folder.glob("*.safetensors") for name, x in load_file(file).items()}
    model.load_state_dict(model.state_dict_adapter.from_hf(tensors), strict=True)
    for tensor in model.state_dict().values():
        tensor.fill_(float("nan"))
    settings = CheckpointingConfig(checkpoint_dir=folder.parent, dequantize_base_checkpoint=mxfp4)
    Checkpointer(settings, 0, 0, 0).load_model(model, str(folder), is_init_step=True)
    if unloaded := [name for name, tensor in model.state_dict().items() if tensor.isnan().any()]:
        sys.exit(f"not loaded: {unloaded}")
    if target == "nemo":  # on several ranks, the checkpointer asks the files for exactly these
        wanted = model.state_dict_adapter.to_hf(model.state_dict(), quantization=mxfp4)
        if other := {(n, x.shape) for n, x in wanted.items()} ^ {(n, x.shape) for n, x in tensors.items()}:
            sys.exit(f"asked for but not stored, or the reverse: {other}")
    return model


@torch.no_grad()
def check(source: Path, target: TargetName, mxfp4: bool = False) -> bool:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name, "export")
        config = export_hf(source, folder, target=target, mxfp4=mxfp4).config
        tokens = torch.randint(config.vocab_size, (1, 12), generator=torch.Generator().manual_seed(0))
        theirs = load_in_nemo(folder, target, mxfp4)(tokens.to(DEVICE)).logits.cpu()
        error = (theirs - load_model(folder)(tokens)).abs().max().item()
    label = f"{source.name} --target {target}" + " --mxfp4" * mxfp4
    print(f"{label}: nothing missing or unexpected; logits differ by at most {error:.1e}", flush=True)
    return error < TOLERANCE


def main() -> None:
    # Autotuning only costs time here, and needs a GPU: take each kernel's first configuration.
    triton.runtime.Autotuner._bench = lambda *args, **kwargs: [0.0]
    cases = [(GOLDEN / "text", False), (GOLDEN / "mxfp4" / "model", True)]
    if sys.argv[1:]:
        cases = [(Path(sys.argv[1]), False)]
    targets: list[TargetName] = ["any", "nemo"]
    agreed = [check(source, target, mxfp4) for source, mxfp4 in cases for target in targets]
    sys.exit(None if all(agreed) else f"logits differ by more than {TOLERANCE}")


if __name__ == "__main__":
    main()
