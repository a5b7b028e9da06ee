"""Sparse attention as its definition reads, one query at a time. It shares no code with the package."""

from typing import NamedTuple

import torch


class Result(NamedTuple):
    y: torch.Tensor
    kl: torch.Tensor
    """[tokens]: each query's KL divergence from the attention that was run to the indexer's softmax."""
    kept: torch.Tensor
    """For each query that has more than top_k keys: the share of dense attention that its selection has."""
    peak: torch.Tensor
    """[heads]: the largest log-sum-exp of a query's logits."""


def rms_norm(x, weight):
    return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * weight


def index_scores(w, x, query_latent, eps):
    heads, width = len(w["indexer.weights_proj.weight"]), len(w["indexer.wk.weight"])
    q = (query_latent @ w["indexer.wq_b.weight"].T).view(-1, heads, width)
    k = x @ w["indexer.wk.weight"].T
    k = k - k.mean(-1, keepdim=True)
    k = k / (k.square().mean(-1, keepdim=True) + eps).sqrt()
    k = k * w["indexer.k_norm.weight"] + w["indexer.k_norm.bias"]
    head_weights = x @ w["indexer.weights_proj.weight"].T
    return (head_weights[:, :, None] * (q @ k.T).relu()).sum(1) / (heads * width) ** 0.5


def document(w, x, config, *, dense=False):
    """One document through a layer whose weights `w` go by their released names, after `self_attn.`."""
    mla, top_k = config.mla, config.indexer.top_k
    query_latent = rms_norm(x @ w["q_a_proj.weight"].T, w["q_a_layernorm.weight"])
    q = (query_latent @ w["q_b_proj.weight"].T).view(len(x), mla.num_heads, -1)
    down = x @ w["kv_a_proj_with_mqa.weight"].T
    latent, shared = rms_norm(down[:, : mla.kv_rank], w["kv_a_layernorm.weight"]), down[:, mla.kv_rank :]
    kv = (latent @ w["kv_b_proj.weight"].T).view(len(x), mla.num_heads, -1)
    k = torch.cat([kv[..., : mla.key_dim], shared[:, None].expand(-1, mla.num_heads, -1)], dim=2)
    v = kv[..., mla.key_dim :]
    logits = torch.einsum("thd,shd->ths", q, k) / k.shape[2] ** 0.5
    index = index_scores(w, x.detach(), query_latent.detach(), config.norm_eps)

    outputs, kl, kept, lse = [], [], [], []
    for t, scores in enumerate(index.tolist()):
        chosen = sorted(range(t + 1), key=lambda s: (-scores[s], s))[:top_k]
        keys = list(range(t + 1)) if dense else chosen
        probabilities = logits[t][:, keys].softmax(1)
        outputs.append(torch.einsum("hs,shd->hd", probabilities, v[keys]).flatten())
        p = probabilities.detach().sum(0)
        p = p / p.sum()
        kl.append((p.xlogy(p) - p * index[t, keys].log_softmax(0)).sum())
        lse.append(logits[t][:, keys].logsumexp(1))
        if t >= top_k:
            kept.append(logits[t, :, : t + 1].softmax(1)[:, chosen].sum(1).mean().item())
    o = torch.stack(outputs)
    if mla.output_gate:
        o = o * (x @ w["g_proj.weight"].T).sigmoid()
    peak = torch.stack(lse).detach().amax(0)
    return Result(o @ w["o_proj.weight"].T, torch.stack(kl), torch.tensor(kept, dtype=x.dtype), peak)


def layer(w, x, lengths, config, *, dense=False):
    """Packed documents."""
    y, kl, kept, peak = zip(
        *(document(w, part, config, dense=dense) for part in x.split(lengths)), strict=True
    )
    return Result(torch.cat(y), torch.cat(kl), torch.cat(kept), torch.stack(peak).amax(0))
