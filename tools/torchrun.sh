#!/usr/bin/env bash
# Run this on every node:  NODES=4 HEAD=first-host tools/torchrun.sh RECIPE --out DIR [flags]
set -euo pipefail

# torchrun kills its ranks this many seconds after passing on a SIGTERM: leave time for a step and a save.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-280}
exec torchrun \
    --nnodes "${NODES:?set NODES to the number of nodes}" \
    --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
    --rdzv-backend c10d \
    --rdzv-endpoint "${HEAD:?set HEAD to the host name of one node}:${PORT:-29400}" \
    --rdzv-id "${JOB:-megak3}" \
    --max-restarts "${RESTARTS:-3}" \
    -m megak3 train "$@"
