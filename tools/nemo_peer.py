"""NeMo Automodel's K3, with our initial weights, for bench_step.py.

It runs every fused path that it offers without Transformer Engine, and keeps bf16 gradients.
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from benches.harness import speed_up_autotuning
from nemo_automodel.components.models.common import BackendConfig
from nemo_automodel.components.models.kimi_k3 import model as nemo
from nemo_automodel.components.models.kimi_k3.config import KimiK3TextConfig
from torch import Tensor

from megak3.engine.recipe import Recipe
from megak3.hf.config import config_to_hf
from megak3.layers import Batch
from megak3.parallel import Mesh
from megak3.parallel.init import initialize
from megak3.parallel.sharding import materialize, pieces_of


@torch.compile
def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), targets)


class NemoPeer:
    def __init__(self, recipe: Recipe, batch: Batch, device: torch.device) -> None:
        speed_up_autotuning(Path.home() / ".cache/megak3/autotune_winners.json", deadline_s=25)
        self.tokens = batch.tokens.view(recipe.data.micro_batch, -1).to(device)
        self.targets = batch.targets.to(device)
        settings = {key: value for key, value in config_to_hf(recipe.model).items() if value is not None}
        config = KimiK3TextConfig(
            **settings, situ_backend="triton_fast_math", attn_res_triton=True, kda_chunk_impl="fused"
        )
        backend = BackendConfig(
            attn="sdpa",
            linear="torch",
            experts="torch_mm",
            dispatcher="torch",
            compile_norm=True,
            compile_situ=True,
        )
        with device:
            self.model = nemo.KimiK3ForCausalLM(config, backend=backend)
        self.model.initialize_weights(buffer_device=device)
        self.model.train()

        ours = recipe.build_model(Mesh())
        materialize(ours, device)
        pieces = [piece for parameter in ours.parameters() for piece in pieces_of(parameter)]
        initialize(pieces, recipe.seed, device)
        released = {piece.part.name: piece.data for piece in pieces}
        self.model.load_state_dict(self.model.state_dict_adapter.from_hf(released), strict=True)

    def router_biases(self) -> list[Tensor]:
        return [x for name, x in self.model.state_dict().items() if name.endswith("e_score_correction_bias")]

    def force_balance(self) -> None:
        """Replace the routers with NeMo's own stand-in for benchmarks."""
        for layer in self.model.modules():
            if isinstance(layer, nemo.KimiK3MoE):
                layer.gate = nemo.FakeBalancedGate(layer.experts.config)

    def forward(self) -> Tensor:
        return cross_entropy(self.model(self.tokens).logits, self.targets)

    def embedding_grad(self) -> Tensor:
        return self.model.model.embed_tokens.weight.grad
