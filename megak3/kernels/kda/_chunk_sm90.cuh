// What the Hopper kernels do to a chunk before it meets the state: the work of `prepare`, in shared memory.
//
// A block of two warp groups takes one head of one segment. Each warp owns 16 channels, as the rows of its
// registers, whose columns are the 64 tokens. In shared memory a tile is [token, channel], as two boxes.

constexpr int D = 128, CHUNK = 64;
constexpr u32 BLOCK = 16 * 128, BOX = 4 * BLOCK, TILE = 2 * BOX;  // bytes in 16 rows of a box, a box, a tile
constexpr float LOG2_E = 1.4426950408889634f, NORM_EPS = 1e-6f, QUERY_SCALE = 0.08838834764831845f;
constexpr float STEP_SCALE = 1024;  // keeps slow decays clear of float16's subnormals

// Offsets in shared memory. Warp group 0 multiplies the keys and 1 the queries, so those lie a tile apart.
constexpr u32 GATES = 0, KEYS = TILE, QUERIES = 2 * TILE, K_LEFT = 3 * TILE, Q_LEFT = 4 * TILE;
// A box of right factors has 96 rows: the early keys as seen from the late half's middle, then all keys.
constexpr u32 RIGHTS = 5 * TILE, RIGHT_BOX = 6 * BLOCK, K_RIGHT = RIGHTS + 2 * BLOCK;
constexpr u32 SCORES = RIGHTS + 2 * RIGHT_BOX, SPARE = SCORES + BOX;  // each kernel has seven more tiles
// Then floats: inverse norms of keys and of queries, betas, and 128 for a kernel's own use.
constexpr u32 SCALES = 14 * TILE, BETAS = SCALES + 512, VECTOR = BETAS + 256, BARRIERS = VECTOR + 512;

struct Problem {
  Matrix inputs[3], d_inputs[3];              // gate, k and q
  Matrix incoming, outgoing, written, states;  // incoming: v, or d_out
  const int4* segments;
  const unsigned short* beta;
  const float *a_log, *dt_bias, *first;  // going back, `first` and `last` are gradients, in the order met
  float *last, *transitions, *d_a_log, *d_dt_bias;
  unsigned short* d_beta;
  float lower_bound;
  int heads;
};

// Makes what the block wrote to shared memory visible to its threads, the tensor cores and the copy engine.
DEVICE void publish() {
  fence_for_tma();
  __syncthreads();
}

// One chunk of a segment, and the rows that it has in the tensors of tokens and in those of chunks.
struct Place {
  int start, end, index, column;
  DEVICE int length() const { return end - start; }  // 64 or more if the chunk is full
  DEVICE Box tokens(int box, int skipped = 0) const { return Box(start + skipped, column + 64 * box, end); }
  DEVICE Box matrix(int rows, int top, int box) const {
    return Box(index * rows + top, 64 * box, (index + 1) * rows);
  }
  // A state is two columns of two boxes.
  DEVICE Box state(int box) const { return matrix(D, (box & 1) * 64, box >> 1); }
};

struct Segment {
  int4 entry;  // as in Plan.segments
  int heads, head, steps;
  DEVICE Segment(const Problem& p) : entry(p.segments[blockIdx.x / p.heads]), heads(p.heads) {
    entry = {uniform(entry.x), uniform(entry.y), uniform(entry.z), uniform(entry.w)};
    head = uniform(blockIdx.x % heads), steps = (entry.w + CHUNK - 1) / CHUNK;
  }
  DEVICE u64 slot() const { return u64(entry.x) * heads + head; }
  DEVICE Place chunk(int n) const {
    return {entry.z + n * CHUNK, entry.z + entry.w, (entry.y + n) * heads + head, head * D};
  }
};

// Warps take a box each, since issuing a copy is slow. `done` counts the boxes.
DEVICE void load_box(const Matrix& from, Box at, u32 to, Barrier done) {
  done.expect(BOX);
  from.load(at, shared_address(to), done);
}

template <bool READS>
DEVICE void load_inputs(const Problem& p, int warp, Place at, Barrier done) {
  if (warp < 4 + 2 * READS && elected())
    load_box(p.inputs[warp >> 1], at.tokens(warp & 1), GATES + warp * BOX, done);
}

// The first 64 threads get a token's logit each, as its bits, so that nothing waits for the load yet.
DEVICE u32 load_logit(const Problem& p, Segment segment, Place at) {
  int token = threadIdx.x;
  return token < min(at.length(), CHUNK) ? p.beta[u64(at.start + token) * p.heads + segment.head] : 0;
}

template <int N>
DEVICE void round_pairs(u32 (&pairs)[N], const float* values) {
  UNROLL for (int i = 0; i < N; i++) pairs[i] = pack(values[2 * i], values[2 * i + 1]);
}

struct Thread {
  int lane = threadIdx.x % 32, warp = uniform(threadIdx.x / 32), group = warp >> 2, quarter = warp & 3;
  int row = lane / 4, column = 2 * (lane % 4);  // of its first value
  // Where it points for a block of 16 x 16: the warp's columns of a box, or the first columns.
  u32 down = (lane / 16 * 8 + lane % 8) * 128 + ((2 * quarter + lane / 8 % 2) ^ lane % 8) * 16;
  u32 along = lane % 16 * 128 + (lane / 16 ^ lane % 8) * 16;

  // Keeps the compiler from filling the registers with addresses that it found ahead of time.
  DEVICE void refresh() {
    forget(group), forget(quarter), forget(warp), forget(down), forget(along), forget(column), forget(row),
        forget(lane);
  }

  // The warp's 16 columns of a box, transposed: `n` counts 16 rows.
  DEVICE void read_columns(u32* to, u32 box, int n) const { read_matrices<true>(to, down + box + n * BLOCK); }
  DEVICE void write_columns(const u32* from, u32 box, int n) const {
    write_matrices<true>(from, down + box + n * BLOCK);
  }
  // Columns 16 n on of the 16 rows at `block`. From n = 4 they lie in a box `stride` further.
  DEVICE u32 rows(u32 block, int n, u32 stride = BOX) const {
    return (along ^ n % 4 * 32) + block + n / 4 * stride;
  }

  // The scalar products of the rows of two matrices of 16 x 128, for this thread's two rows.
  DEVICE float2 row_products(const u32* a, const u32* b) const {
    float top[4] = {}, bottom[4] = {};
    UNROLL for (int i = 0; i < 32; i += 4)
      mma<false>(top, a + i, b[i], b[i + 2]), mma<false>(bottom, a + i, b[i + 1], b[i + 3]);
    int diagonal = 4 * row + row / 2;
    return {__shfl_sync(~0u, row % 2 ? top[1] : top[0], diagonal),
            __shfl_sync(~0u, row % 2 ? bottom[3] : bottom[2], diagonal)};
  }
};

// The stages of one chunk, with a barrier between each and the next. READS says whether queries take part.
template <bool READS>
struct Chunk : Thread {
  float rate, bias[2], inverse_step;  // the gate's logit, in base 2, is rate * gate + bias
  u32 gates[16], keys[16], queries[16];
  float logs[32];           // of the decays from the middle of each half
  float early[2], late[2];  // the root of each half's decay, by row
  u32 q_in[16], k_in[16], k_out[16], scores[16];  // the last two are float16 until they are solved

  DEVICE Chunk(const Problem& p, int head) {
    check_shared_address();
    rate = expf(p.a_log[head]) * LOG2_E, inverse_step = fast_inverse(-p.lower_bound * LOG2_E * STEP_SCALE);
    UNROLL for (int h = 0; h < 2; h++) bias[h] = rate * p.dt_bias[head * D + 16 * warp + row + 8 * h];
  }

  DEVICE float argument(int i, int e) const { return fmaf(unpack(gates[i], e), rate, bias[i % 2]); }
  DEVICE float whole_decay(int h) const { return (early[h] * late[h]) * (early[h] * late[h]); }

  // A token's log2-decay, times -STEP_SCALE.
  DEVICE float step(int i, int e) const {
    return fast_inverse(fmaf(fast_exp2(-argument(i, e)), inverse_step, inverse_step));
  }

  // The log2-decays from the middle of a half chunk, for its first or second 16 tokens.
  // Half of each step up to a token counts against it, and half of each later one for it.
  DEVICE void sum_steps(float* sums, const u32* steps, int second) const {
    constexpr float WEIGHT = 0.5f / STEP_SCALE;
    u32 before = pack_half(-WEIGHT, -WEIGHT), after = pack_half(WEIGHT, WEIGHT);
    u32 around = pack_half(column <= row ? -WEIGHT : WEIGHT, column < row ? -WEIGHT : WEIGHT);
    UNROLL for (int i = 0; i < 8; i++) sums[i] = 0;
    UNROLL for (int n = 0; n < 2; n++) UNROLL for (int m = 0; m < 2; m++) {
        auto signs = [&, to = 2 * second + n](int from) {
          return from < to ? before : from == to ? around : after;
        };
        mma<true>(sums + 4 * n, steps + 4 * m, signs(2 * m), signs(2 * m + 1));
    }
  }

  // Takes the inputs into registers, and finds log-decays, norms and betas. `stash` gets a copy of k and q.
  DEVICE void open(int length, u32 logit, u32 stash = 0) {
    UNROLL for (int n = 0; n < 4; n++) read_columns(gates + 4 * n, GATES + group * BOX, n);
    if (length < CHUNK) {  // a gate of -2^64 is shut: such tokens have no decay, and no gradient
      UNROLL for (int i = 0; i < 16; i++) {
        int left = length - column - 8 * (i / 2);
        u32 kept = (left > 0) * 0xffffu | (left > 1) * 0xffff0000u;
        gates[i] = gates[i] & kept | 0xdf80df80 & ~kept;
      }
    }
    u32 steps[16];
    UNROLL for (int i = 0; i < 16; i++) steps[i] = pack_half(step(i, 0), step(i, 1));
    if (threadIdx.x < CHUNK)
      shared(BETAS)[threadIdx.x] = fast_inverse(1 + fast_exp2(-LOG2_E * unpack(logit, 0)));
    if (READS || group == 0) {
      u32 vectors[32], block = group * TILE + quarter * BLOCK;
      UNROLL for (int n = 0; n < 8; n++) read_matrices<false>(vectors + 4 * n, rows(KEYS + block, n));
      if (stash)
        UNROLL for (int n = 0; n < 8; n++) write_matrices<false>(vectors + 4 * n, rows(stash + block, n));
      float2 squares = row_products(vectors, vectors);
      if (column < 4)
        shared(SCALES)[16 * warp + row + 4 * column] = rsqrtf((column ? squares.y : squares.x) + NORM_EPS);
    }
    UNROLL for (int n = 0; n < 4; n++) sum_steps(logs + 8 * n, steps + n / 2 * 8, n % 2);
    UNROLL for (int n = 0; n < 4; n++) {
      read_columns(keys + 4 * n, KEYS + group * BOX, n);
      if (READS) read_columns(queries + 4 * n, QUERIES + group * BOX, n);
    }
  }

  // Decays the keys and queries: the factors of their products go to shared memory, the rest to registers.
  DEVICE void spread() {
    UNROLL for (int h = 0; h < 2; h++) {
      early[h] = __shfl_sync(~0u, fast_exp2(logs[13 + 2 * h]), lane | 3);
      late[h] = __shfl_sync(~0u, fast_exp2(logs[29 + 2 * h]), lane | 3);
    }
    UNROLL for (int n = 0; n < 4; n++) {
      u32 q_left[4], k_left[4], k_right[4], k_late[4];
      UNROLL for (int m = 0; m < 4; m++) {
        int i = 4 * n + m, h = m % 2;
        float2 scales[2];
        UNROLL for (int of = 0; of < 1 + READS; of++)
          scales[of] = *shared<float2>(SCALES + 4 * (64 * of + i / 2 * 8 + column));
        float from_start = n < 2 ? early[h] : early[h] * early[h] * late[h], q[2], left[2], right[2], seen[2];
        UNROLL for (int e = 0; e < 2; e++) {
          float log = logs[2 * i + e], key = unpack(keys[i], e) * (e ? scales[0].y : scales[0].x);
          float factor = fast_exp2(log);
          left[e] = -key * factor, right[e] = key * fast_exp2(-log);
          seen[e] = n < 2 ? right[e] * early[h] * late[h] : right[e];
          if (READS) q[e] = unpack(queries[i], e) * (e ? scales[1].y : scales[1].x) * factor;
        }
        k_left[m] = pack(left[0], left[1]), k_right[m] = pack(right[0], right[1]),
        k_late[m] = pack(seen[0], seen[1]);
        k_in[i] = pack(left[0] * from_start, left[1] * from_start);
        k_out[i] = pack_half(seen[0] * late[h], seen[1] * late[h]);
        from_start *= QUERY_SCALE;
        if (READS) q_left[m] = pack(q[0], q[1]), q_in[i] = pack(q[0] * from_start, q[1] * from_start);
      }
      write_columns(k_left, K_LEFT + group * BOX, n), write_columns(k_right, K_RIGHT + group * RIGHT_BOX, n);
      if (n < 2) write_columns(k_late, RIGHTS + group * RIGHT_BOX, n);
      if (READS) write_columns(q_left, Q_LEFT + group * BOX, n);
    }
    UNROLL for (int i = 0; i < 16; i++) scores[i] = 0;  // or the compiler would keep the last chunk's
    pin(k_in), pin(k_out);
    if (READS) pin(q_in);
  }

  // The decayed products of every pair of tokens, to `scores`: of keys in group 0, of queries in group 1.
  DEVICE void multiply() {
    float products[48];
    begin_products();
    UNROLL for (int k = 0; k < 8; k++)
      wgmma<96, false, false>(products, K_LEFT + group * TILE + k / 4 * BOX + k % 4 * 32,
                              RIGHTS + k / 4 * RIGHT_BOX + k % 4 * 32, k > 0);
    commit_products();
    await_products(products);
    int limit = 16 * quarter + row + group - column;  // those above the diagonal may have overflowed
    UNROLL for (int i = 0; i < 16; i++) {
      auto kept = [&](int e) {
        float x = i >= 8 || quarter < 2 ? products[16 + 2 * i + e] : products[2 * i + e];
        return i / 2 * 8 + e - i % 2 * 8 < limit ? x : 0.f;
      };
      scores[i] = pack_half(kept(0), kept(1));
    }
  }

  // Group 0 writes its products to the box `lower`, with each diagonal block replaced by that of `solves`.
  DEVICE void invert_diagonal(u32 lower) {
    u32 block = lower + quarter * BLOCK, diagonal = rows(block, quarter), plain[4], turned[4], solved[2];
    UNROLL for (int n = 0; n < 4; n++) write_matrices<false>(scores + 4 * n, rows(block, n));
    __syncwarp();
    read_matrices<false>(plain, diagonal), read_matrices<true>(turned, diagonal);
    UNROLL for (int h = 0; h < 2; h++) {
      float2 beta = *shared<float2>(BETAS + 4 * (16 * quarter + 8 * h + column));
      u32 pair = row % 2 ? pack_half(unpack_half(plain[3 * h], 0) * (beta.x * beta.y), beta.y)
                         : pack_half(beta.x, 0);
      solved[h] = row / 2 == column / 2 ? pair : 0;
    }
    // Multiplies two pairs of 8 x 8 matrices at once.
    auto twice = [](u32* results, u32 a0, u32 a1, u32 b0, u32 b1) {
      float sums[4] = {};
      u32 a[4] = {a0, 0, 0, a1};
      mma<true>(sums, a, b0, b1);
      results[0] = pack_half(sums[0], sums[1]), results[1] = pack_half(sums[2], sums[3]);
    };
    u32 joins[2];
    UNROLL for (int level = 1; level < 3; level++) {
      bool joined = (row >> level ^ 1) == column >> level;
      twice(joins, solved[0], solved[1], turned[0], turned[3]);
      twice(joins, joined ? joins[0] : 0, joined ? joins[1] : 0, transposed(solved[0]),
            transposed(solved[1]));
      if (joined) solved[0] = joins[0], solved[1] = joins[1];
    }
    twice(joins, solved[1], 0, turned[1], 0);
    twice(joins, joins[0], 0, transposed(solved[0]), 0);
    u32 whole[4] = {solved[0], joins[0], 0, solved[1]};
    __syncwarp();
    write_matrices<false>(whole, diagonal);
  }

  // Multiplies k_out by `solves`, and if BOTH then scores too, by substitution, 16 columns at a time.
  template <bool BOTH>
  DEVICE void substitute(u32 lower, u32 k_out_tile) {
    UNROLL for (int n = 3; n >= 0; n--) {
      u32 blocks[4][4];
      UNROLL for (int m = 3; m >= n; m--) read_matrices<true>(blocks[m], rows(lower + m * BLOCK, n));
      UNROLL for (int which = 0; which < 1 + BOTH; which++) {
        u32 *x = which ? scores : k_out, rest[4], rounded[4];
        float sums[8], solved[8] = {}, scale = which && READS ? QUERY_SCALE : 1;
        auto add = [&](float* to, const u32* a, const u32* b) {
          mma<true>(to, a, b[0], b[1]), mma<true>(to + 4, a, b[2], b[3]);
        };
        UNROLL for (int i = 0; i < 8; i++) sums[i] = unpack_half(x[4 * n + i / 2], i % 2);
        UNROLL for (int m = 3; m > n; m--) add(sums, x + 4 * m, blocks[m]);
        UNROLL for (int i = 0; i < 4; i++)
          rest[i] = n == 3 ? x[4 * n + i] : pack_half(sums[2 * i], sums[2 * i + 1]);
        add(solved, rest, blocks[n]);
        UNROLL for (int i = 0; i < 4; i++) {
          x[4 * n + i] = pack_half(solved[2 * i], solved[2 * i + 1]);
          rounded[i] = pack(solved[2 * i] * scale, solved[2 * i + 1] * scale);
        }
        if (which)
          write_matrices<false>(rounded, rows(SCORES + quarter * BLOCK, n));
        else
          write_columns(rounded, k_out_tile + group * BOX, n);
      }
    }
  }

  // Writes k_out and SCORES. Without queries, SCORES gets `solves` itself.
  DEVICE void solve(u32 lower, u32 k_out_tile) {
    if (group == 0) return substitute<false>(lower, k_out_tile);
    u32 ones = pack_half(row == column, row == column + 1);
    if (!READS) UNROLL for (int i = 0; i < 16; i++) scores[i] = i / 4 == quarter && i % 4 % 3 == 0 ? ones : 0;
    substitute<true>(lower, k_out_tile);
  }
};
