// Carries a state's gradient back through a segment, and finds every input's gradient on the way:
// `prepare`, `scan_back` and `gradients` in one kernel. _gradients_triton.py has the same algebra.
//
// The state's gradient stays in registers as [key, value], so a warp has the same channels throughout.

// Tiles that are free by then serve twice.
constexpr u32 STASH = SPARE, D_V = STASH + 2 * TILE, D_OUT = D_V + TILE, WRITTEN = D_OUT + TILE;
constexpr u32 STATE = WRITTEN + TILE;
constexpr u32 D_STATE = KEYS, K_OUT = GATES, LOWER = D_V, SIZES = VECTOR, ODDS = VECTOR + 256;

// The gradients of the pairs whose reader is a key (0) or a query (1) in that half of the chunk: 32 rows.
DEVICE u32 pairs_at(int reader, int half) {
  return half ? SCORES + reader * 2 * BLOCK : RIGHTS + reader * RIGHT_BOX;
}

// sums = a x b^T over the values, for a box's worth of rows of each.
DEVICE void over_values(float* sums, u32 a, u32 a_stride, u32 b) {
  UNROLL for (int k = 0; k < 8; k++)
    wgmma<64, false, false>(sums, a + k / 4 * a_stride + k % 4 * 32, b + k / 4 * BOX + k % 4 * 32, k > 0);
}

// d_state += readers x their gradients, summed over the tokens.
DEVICE void add_reads(float* d_state, const u32* readers, u32 d_reads) {
  UNROLL for (int k = 0; k < 4; k++) wgmma<128, true>(d_state, readers + 4 * k, d_reads + k * BLOCK);
}

// The gradients of a warp's left and right factors, times `boost`.
struct Factors {
  float lefts[2][32], right[32];  // keys, then queries

  // What the readers in one half of the chunk and the writers in one half owe each other.
  DEVICE void add_pairs(int group, int readers, int writers) {
    UNROLL for (int reader = 0; reader < 2; reader++) UNROLL for (int k = 0; k < 2; k++) {
      u32 pairs = pairs_at(reader, readers) + 64 * writers;
      wgmma<32, true, false>(lefts[reader] + 16 * readers,
                             K_RIGHT + group * RIGHT_BOX + (2 * writers + k) * BLOCK, pairs + 32 * k);
      wgmma<32, true, true>(right + 16 * writers,
                            K_LEFT + reader * TILE + group * BOX + (2 * readers + k) * BLOCK,
                            pairs + k * BLOCK);
    }
  }
};

// Writes the gradients of this group's pairs, of known size, and returns that size.
// Products with e^±80 leave little range, so all gradients are divided by it until the end.
template <class Work>
DEVICE float write_pairs(const Thread& t, float (&pairs)[32], Work after_barrier) {
  float largest = 1e-18f;
  UNROLL for (int i = 0; i < 32; i++) largest = fmaxf(largest, fabsf(pairs[i]));
  largest = __uint_as_float(__reduce_max_sync(~0u, __float_as_uint(largest)));
  if (t.lane == 0) shared(SIZES)[t.warp] = largest;
  __syncthreads();
  after_barrier();
  UNROLL for (int warp = 0; warp < 8; warp++) largest = fmaxf(largest, shared(SIZES)[warp]);
  float size = largest / 1024, weight = fast_inverse(size) * (t.group ? QUERY_SCALE : 1);
  int limit = 16 * t.quarter + t.row + t.group - t.column;
  UNROLL for (int i = 0; i < 32; i++)
    pairs[i] = i / 4 * 8 + i % 2 - i / 2 % 2 * 8 < limit ? pairs[i] * weight : 0;
  u32 rounded[16], block = pairs_at(t.group, t.quarter >> 1) + (t.quarter & 1) * BLOCK;
  round_pairs(rounded, pairs);
  UNROLL for (int n = 0; n < 4; n++) write_matrices<false>(rounded + 4 * n, t.rows(block, n));
  return size;
}

// Takes from 16 tokens' gradients what lies along their keys or queries, and stores them with the gates'.
DEVICE void through_norm(const Thread& t, const Problem& p, Place at) {
  u32 vectors[32], grads[32], block = t.group * TILE + t.quarter * BLOCK;
  UNROLL for (int n = 0; n < 8; n++) {
    read_matrices<false>(vectors + 4 * n, t.rows(STASH + block, n));
    read_matrices<false>(grads + 4 * n, t.rows(K_LEFT + block, n));
  }
  float2 along = t.row_products(vectors, grads);
  float top = shared(SCALES)[16 * t.warp + t.row], bottom = shared(SCALES)[16 * t.warp + t.row + 8];
  top *= -along.x * top, bottom *= -along.y * bottom;
  UNROLL for (int i = 0; i < 32; i++)
    grads[i] = multiply_add(vectors[i], i % 2 ? pack(bottom, bottom) : pack(top, top), grads[i]);
  UNROLL for (int n = 0; n < 8; n++) write_matrices<false>(grads + 4 * n, t.rows(K_LEFT + block, n));
  fence_for_tma();
  if (elected()) {
    UNROLL for (int box = 0; box < 2; box++)
      p.d_inputs[1 + t.group].store(at.tokens(box, 16 * t.quarter),
                                    shared_address(K_LEFT + block + box * BOX), false);
    p.d_inputs[0].store(at.tokens(t.group, 16 * t.quarter),
                        shared_address(K_RIGHT + t.group * RIGHT_BOX + t.quarter * BLOCK), false);
  }
}

extern "C" __global__ __launch_bounds__(256, 1) void NAME(const __grid_constant__ Problem p) {
  Segment segment(p);
  Chunk<true> c(p, segment.head);
  Barrier inputs_arrived{shared_address(BARRIERS)}, rest_arrived = inputs_arrived[1];
  // The eight boxes from D_OUT on, one for each warp.
  auto rest = [&](Place at) {
    return c.group ? at.state(c.quarter) : c.warp < 2 ? at.tokens(c.warp) : at.matrix(CHUNK, 0, c.warp - 2);
  };
  auto source = [&]() -> const Matrix& { return c.group ? p.states : c.warp < 2 ? p.incoming : p.written; };
  auto load_rest = [&](Place at) {
    if (elected()) load_box(source(), rest(at), D_OUT + c.warp * BOX, rest_arrived);
  };
  if (threadIdx.x == 0) inputs_arrived.init(6), rest_arrived.init(8);
  publish();
  Place last = segment.chunk(segment.steps - 1);
  load_inputs<true>(p, c.warp, last, inputs_arrived), load_rest(last);
  u32 logit = load_logit(p, segment, last);

  float d_state[64], d_bias[2] = {}, d_rate[2] = {};
  auto stored_at = [&](const float* states, int i) {
    return states + (segment.slot() * D + 16 * c.warp + c.row) * D + c.column +
           (i / 2 % 2 * 8 * D + i / 4 * 8 + i % 2);
  };
  UNROLL for (int i = 0; i < 64; i++) d_state[i] = p.first ? *stored_at(p.first, i) : 0;

  for (int step = 0; step < segment.steps; step++) {
    bool more = step + 1 < segment.steps;
    Place at = segment.chunk(segment.steps - 1 - step), next = segment.chunk(segment.steps - 1 - step - more);
    c.refresh();
    inputs_arrived.wait(step % 2);
    c.open(at.length(), logit, STASH);
    if (threadIdx.x < CHUNK) shared(ODDS)[threadIdx.x] = fast_exp2(LOG2_E * fminf(-unpack(logit, 0), 80));
    await_stores();
    __syncthreads();
    if (more && c.warp < 6 && elected()) prefetch(p.inputs[c.warp >> 1], next.tokens(c.warp & 1));
    logit = load_logit(p, segment, next);
    c.spread();
    publish();

    // Group 0 has the longer way to the solve, so it takes the tensor cores first.
    float d_kept[2];
    if (c.group == 0) c.multiply(), c.invert_diagonal(LOWER);
    {
      u32 rounded[32];
      round_pairs(rounded, d_state);
      UNROLL for (int n = 0; n < 8; n++)
        write_matrices<false>(rounded + 4 * n, c.rows(D_STATE + c.warp * BLOCK, n, TILE));
      UNROLL for (int i = 0; i < 64; i++) d_state[i] *= c.whole_decay(i / 2 % 2);
    }
    if (c.group == 1) c.multiply();
    __syncthreads();
    c.solve(LOWER, K_OUT);
    rest_arrived.wait(step % 2);
    begin_products(d_state, c.q_in);
    add_reads(d_state, c.q_in, D_OUT);
    commit_products();
    publish();

    // The values' gradient, [token, value], which completes the state's.
    c.refresh();
    Factors d = {};  // left undefined, they would make the compiler run all products in series
    float pairs[32];
    {
      float d_values[32];
      begin_products();
      UNROLL for (int k = 0; k < 4; k++)
        wgmma<64, true, true>(d_values, SCORES + k * BLOCK, D_OUT + c.group * BOX + k * BLOCK, k > 0);
      UNROLL for (int k = 0; k < 8; k++)
        wgmma<64, false, true>(d_values, K_OUT + k / 4 * BOX + k % 4 * 32,
                               D_STATE + c.group * TILE + k * BLOCK);
      commit_products();
      over_values(d.right, D_STATE + c.group * BOX, TILE, WRITTEN);
      commit_products();
      await_products<1>(d_values, d_state);
      u32 rounded[16];
      round_pairs(rounded, d_values);
      UNROLL for (int n = 0; n < 4; n++)
        write_matrices<false>(rounded + 4 * n, c.rows(D_V + c.warp * BLOCK, n));
    }
    {  // What the whole chunk's decay owes to the state that it keeps.
      u32 state[32], rounded[32];
      UNROLL for (int n = 0; n < 8; n++) {
        read_matrices<false>(state + 4 * n, c.rows(STATE + c.warp * BLOCK, n, TILE));
        read_matrices<false>(rounded + 4 * n, c.rows(D_STATE + c.warp * BLOCK, n, TILE));
      }
      float2 products = c.row_products(state, rounded);
      d_kept[0] = products.x * c.whole_decay(0), d_kept[1] = products.y * c.whole_decay(1);
      pin(d_kept);
    }
    publish();
    if (c.warp >= 6 && elected())
      p.outgoing.store(at.tokens(c.warp & 1), shared_address(D_V + (c.warp & 1) * BOX), false);
    // The pairs' gradients: of keys in group 0, whose diagonal gives beta's, and of queries in group 1.
    begin_products(c.k_in);
    over_values(pairs, D_V + c.group * TILE, BOX, WRITTEN);
    commit_products();
    add_reads(d_state, c.k_in, D_V);
    commit_products();
    await_products<1>(pairs, d.right);
    if (c.group == 0 && c.row / 2 == c.column / 2) UNROLL for (int h = 0; h < 2; h++) {
      int token = 16 * c.quarter + c.row + 8 * h;
      float blocks[4];
      UNROLL for (int n = 0; n < 4; n++)
        blocks[n] = either(c.row % 2, pairs[8 * n + 6 * h + 1], pairs[8 * n + 6 * h]);
      float own = either(c.quarter / 2, either(c.quarter % 2, blocks[3], blocks[2]),
                         either(c.quarter % 2, blocks[1], blocks[0]));
      if (token < at.length())
        p.d_beta[u64(at.start + token) * p.heads + segment.head] = pack(own * shared(ODDS)[token], 0);
    }
    float size = write_pairs(c, pairs, [&] {
      if (more) load_inputs<true>(p, c.warp, next, inputs_arrived);
      await_products(d_state);
      begin_products();
      over_values(d.lefts[1], STATE + c.group * BOX, TILE, D_OUT);
      commit_products();
    });
    begin_products();
    over_values(d.lefts[0], STATE + c.group * BOX, TILE, D_V);
    commit_products();

    // Back to the factors: from the states, then from the other half of the chunk, then from their own.
    c.refresh();
    float boost = fast_inverse(size), d_whole[2] = {};
    UNROLL for (int n = 0; n < 4; n++) {
      u32 k_right[4];
      c.read_columns(k_right, K_RIGHT + c.group * RIGHT_BOX, n);
      UNROLL for (int i = 0; i < 8; i++) {
        int h = i / 2 % 2;
        float grad = d.right[8 * n + i] *= boost * c.late[h];
        d_whole[h] += unpack(k_right[i / 2], i % 2) * (n < 2 ? grad * c.late[h] * c.early[h] : grad);
      }
    }
    UNROLL for (int h = 0; h < 2; h++) UNROLL for (int apart = 1; apart < 4; apart *= 2)
      d_whole[h] += __shfl_xor_sync(~0u, d_whole[h], apart);
    await_products(d.lefts[0], d.lefts[1]);
    UNROLL for (int reader = 0; reader < 2; reader++) UNROLL for (int i = 0; i < 32; i++)
      d.lefts[reader][i] *= (reader ? boost * QUERY_SCALE : boost) * c.early[i / 2 % 2];
    publish();
    if (more) load_rest(next);
    begin_products(d.lefts[0], d.lefts[1], d.right);
    d.add_pairs(c.group, 1, 0);
    commit_products();
    await_products(d.lefts[0], d.lefts[1], d.right);
    UNROLL for (int i = 0; i < 16; i++) {
      float early = c.early[i / 2 % 2], late = c.late[i / 2 % 2];
      UNROLL for (int reader = 0; reader < 2; reader++)
        d.lefts[reader][16 + i] = d.lefts[reader][16 + i] * early * late;
      d.right[i] = d.right[i] * late * early;
    }
    begin_products(d.lefts[0], d.lefts[1], d.right);
    d.add_pairs(c.group, 1, 1), d.add_pairs(c.group, 0, 0);
    commit_products();
    await_products(d.lefts[0], d.lefts[1], d.right);
    __syncthreads();

    // The inputs' gradients replace the factors. A log-gate is in every later token's log-decay, and in the
    // whole chunk's. The factors are taken as they were rounded, so that what a pair of tokens adds at one
    // end cancels exactly at the other. Their sums take two terms, for 16 bits.
    c.refresh();
    float later[4] = {d_whole[0], d_whole[0], d_whole[1], d_whole[1]};
    float slope = c.rate * (-1 / (LOG2_E * LOG2_E * STEP_SCALE));  // `openings` are steps, not sigmoids
    u32 ones = pack(1, 1), from_diagonal = pack(c.column >= c.row, c.column + 1 >= c.row);
    float openings[16];
    u32 steps[8];
    // This changes nothing, but the compiler cannot tell: it finds the decays again instead of spilling them.
    UNROLL for (int i = 0; i < 16; i++) c.gates[i] ^= at.length() >> 31;
    UNROLL for (int n = 3; n >= 0; n--) {
      if (n % 2) {
        UNROLL for (int i = 0; i < 16; i++) openings[i] = c.step(n / 2 * 8 + i / 2, i % 2);
        UNROLL for (int i = 0; i < 8; i++) steps[i] = pack_half(openings[2 * i], openings[2 * i + 1]);
      }
      float logs[8];
      c.sum_steps(logs, steps, n % 2);
      u32 k[4], q[4], right[4], high[4], low[4];
      c.read_columns(k, K_LEFT + c.group * BOX, n), c.read_columns(q, Q_LEFT + c.group * BOX, n);
      c.read_columns(right, K_RIGHT + c.group * RIGHT_BOX, n);
      UNROLL for (int m = 0; m < 4; m++) {
        u32 token = SCALES + 4 * (16 * n + m / 2 * 8 + c.column);
        float2 k_scale = *shared<float2>(token), q_scale = *shared<float2>(token + 256);
        float d_log[2], d_k[2], d_q[2];
        UNROLL for (int e = 0; e < 2; e++) {
          int i = 8 * n + 2 * m + e;
          float decay = fast_exp2(logs[i % 8]), inverse = fast_exp2(-logs[i % 8]);
          d_log[e] = d.lefts[0][i] * unpack(k[m], e) + d.lefts[1][i] * unpack(q[m], e) -
                     d.right[i] * unpack(right[m], e);
          d_k[e] = (d.right[i] * inverse - d.lefts[0][i] * decay) * ((e ? k_scale.y : k_scale.x) * size);
          d_q[e] = d.lefts[1][i] * decay * ((e ? q_scale.y : q_scale.x) * size);
        }
        k[m] = pack(d_k[0], d_k[1]), q[m] = pack(d_q[0], d_q[1]), high[m] = pack(d_log[0], d_log[1]);
        low[m] = pack(d_log[0] - unpack(high[m], 0), d_log[1] - unpack(high[m], 1));
      }
      c.write_columns(k, K_LEFT + c.group * BOX, n), c.write_columns(q, Q_LEFT + c.group * BOX, n);
      float d_gates[8];
      UNROLL for (int i = 0; i < 8; i++) d_gates[i] = later[i % 4];
      UNROLL for (int term = 0; term < 2; term++) {
        mma<false>(d_gates, term ? low : high, from_diagonal, ones);
        mma<false>(d_gates + 4, term ? low : high, 0, from_diagonal);
        if (n > 0) mma<false>(later, term ? low : high, ones, ones);
      }
      UNROLL for (int i = 0; i < 8; i++) {
        int h = i / 2 % 2;
        float argument = c.argument(4 * n + i / 2, i % 2), opening = openings[n % 2 * 8 + i];
        d_gates[i] =
            fmaf(d_gates[i], size * slope, d_kept[h] * slope) * (opening * fmaf(opening, -c.inverse_step, 1));
        d_bias[h] += d_gates[i], d_rate[h] += d_gates[i] * argument;
      }
      pin(d_bias), pin(d_rate), round_pairs(right, d_gates);
      c.write_columns(right, K_RIGHT + c.group * RIGHT_BOX, n);
    }
    publish();
    c.refresh();
    through_norm(c, p, at);
  }
  if (p.last) UNROLL for (int i = 0; i < 64; i++) *(float*)stored_at(p.last, i) = d_state[i];
  UNROLL for (int h = 0; h < 2; h++) {
    UNROLL for (int apart = 1; apart < 4; apart *= 2)
      d_bias[h] += __shfl_xor_sync(~0u, d_bias[h], apart),
          d_rate[h] += __shfl_xor_sync(~0u, d_rate[h], apart);
    u64 channel = segment.slot() * D + 16 * c.warp + c.row + 8 * h;
    if (c.column == 0)
      p.d_dt_bias[channel] = d_bias[h], p.d_a_log[channel] = d_rate[h] * fast_inverse(c.rate);
  }
  await_stores();
}
