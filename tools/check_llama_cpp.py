"""Export for llama.cpp, convert to GGUF, and compare its tokens, stop ids and float32 logits with megak3's.

python tools/check_llama_cpp.py LLAMA_CPP [SOURCE ...]

LLAMA_CPP is a checkout, after `cmake -B build && cmake --build build --target llama`. Needs a C compiler and
transformers. With no SOURCE, it takes five tiny models with random weights.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

import megak3
from megak3.data import load_tokenizer
from megak3.hf import export_hf, open_weights
from megak3.hf.adapter import is_packed
from megak3.kernels.activation import Activation
from megak3.layers import IndexerConfig
from megak3.model import K3_TINY

TOOLS = Path(__file__).parent
TEXT = 2 * "def naïve(x):\n    return [x, 1234.5]  # 你好, and a few more words\n"
LIMITS = {False: 2e-3, True: 0.05}  # by MXFP4, for which llama.cpp rounds the experts' inputs to 8 bits


def run(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command[:3]))} failed:\n{done.stderr[-3000:]}")
    return done.stdout


def tiny_models(folder: Path) -> Iterator[Path]:
    k3 = replace(K3_TINY, num_layers=5, attn_res_block=2, init_std=0.1)
    linear = replace(
        k3,
        attn_res_block=None,
        activation=Activation(None, None),
        kda=replace(k3.kda, gate_lower_bound=None, full_rank_gate=False),
        mla=replace(k3.mla, q_rank=None, output_gate=False),
        moe=replace(k3.moe, latent_size=None, latent_norm=False, num_shared=1, scale=2.446),
    )
    # With few heads, many scores are exactly 0, and llama.cpp breaks such ties another way.
    sparse = replace(k3, indexer=IndexerConfig(top_k=24, num_heads=32, head_dim=32))
    for name, config in (("k3", k3), ("kimi-linear", linear), ("k3.1", sparse)):
        data, optimizer = megak3.DataConfig(seq_len=64, global_batch=2), megak3.OptimizerConfig(lr=0.03)
        recipe = megak3.Recipe(config, data, optimizer, steps=3, dtype="float32", device="cpu")
        megak3.train(replace(recipe, eval=megak3.EvalConfig(every=0)), folder / name)
        yield folder / name
    for name in ("k3", "k3.1"):
        export_hf(folder / name, folder / f"{name}-mxfp4", mxfp4=True)
        yield folder / f"{name}-mxfp4"


def compare(source: Path, checkout: Path, program: Path, folder: Path) -> bool:
    export, packed = folder / "export", is_packed(open_weights(source))
    export_hf(source, export, dtype=torch.float32, mxfp4=packed, target="llama.cpp")
    gguf, logits = folder / "model.gguf", folder / "logits"
    run(sys.executable, TOOLS / "to_gguf.py", checkout, export, "--outtype", "f32", "--outfile", gguf)
    ids, stops = ([*map(int, line.split())] for line in run(program, gguf, TEXT, logits).split("\n"))
    theirs = torch.from_numpy(np.fromfile(logits, np.float32)).view(len(ids), -1)
    with torch.no_grad():
        ours = megak3.load_model(source)(torch.tensor([ids]))[0]
    errors = (theirs - ours).norm(dim=1) / ours.norm(dim=1)
    wanted = np.ravel(json.loads((export / "generation_config.json").read_text())["eos_token_id"]).tolist()
    same_ids, stops_there = ids == load_tokenizer(export).encode(TEXT), set(wanted) <= set(stops)
    print(
        f"{source.name}: relative error of a position's logits {errors.median():.1e} (median), "
        f"{errors.max():.1e} (largest); the same likeliest token at "
        f"{int((theirs.argmax(1) == ours.argmax(1)).sum())} of {len(ids)}; "
        f"{'the same' if same_ids else 'OTHER'} token ids; stops at {stops}, and should at {wanted}"
    )
    return same_ids and stops_there and bool(errors.median() < LIMITS[packed])  # a route may flip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, metavar="LLAMA_CPP")
    parser.add_argument("sources", type=Path, nargs="*", metavar="SOURCE")
    args = parser.parse_args()
    libraries = (args.checkout / "build/bin").resolve()
    with TemporaryDirectory() as name:
        program = Path(name, "logits")
        headers = (f"-I{args.checkout / folder}" for folder in ("include", "ggml/include"))
        linking = f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama", "-lggml"
        run("cc", TOOLS / "llama_cpp_logits.c", "-o", program, *headers, *linking)
        sources = args.sources or [*tiny_models(Path(name))]
        agree = [compare(x, args.checkout, program, Path(name, str(n))) for n, x in enumerate(sources)]
    sys.exit(0 if all(agree) else "llama.cpp disagrees with megak3")


if __name__ == "__main__":
    main()
