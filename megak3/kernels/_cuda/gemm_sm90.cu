// A persistent grouped GEMM for Hopper, with epilogues for the experts and for Newton-Schulz.
//
// In each block one warp streams operand boxes (64 rows of 128 bytes) into a ring of stages, running ahead
// across tiles, while two teams of four warps multiply. The teams either split one 128 x 256 tile, which
// moves the fewest bytes, or take turns (ALTERNATE) on 128 x 128 tiles, so that one's epilogue hides behind
// the other's multiplications. Blocks work in pairs on neighbouring tiles, and each loads half of the operand
// that they share. Pairs claim tiles from a counter: with fixed shares they drift apart and stop meeting in
// L2. Results do not depend on who claims what. gemm.py defines the other names in capitals.
//
// With block-scaled FP8 (BLOCKWISE), three more warps bring each step's scales into the ring. The tensor
// cores sum one step at a time, and a team adds that to its float32 sums while the other team multiplies.

constexpr bool GATED = JOB == GLU || JOB == GLU_BACKWARD, MIRRORED = JOB == SYMMETRIC || JOB == POLYNOMIAL;
constexpr bool OUTER = JOB == ADD_OUTER || MIRRORED && B_ROWS_SUMMED;  // a's rows are summed over too
constexpr int A_BOXES = 2, B_BOXES = ALTERNATE ? 2 : 4, TEAM_BOXES = ALTERNATE ? 2 : 1;
constexpr int TILE_M = 128, TILE_N = (JOB == GLU ? 32 : 64) * B_BOXES, TILE_K = FP8 ? 128 : 64;
constexpr int PAIR_M = ALTERNATE ? 1 : 2, PAIR_N = 2 / PAIR_M;
constexpr int TICKETS = 16;  // claims kept for the teams: more than the loading warp can be ahead by
constexpr int BAND = 16 / PAIR_M;  // pairs walk down bands of this height, to share operands in L2

// Each multiplying warp also has slots for boxes of 16 rows, through which its epilogue reads and writes.
constexpr int BOX_BYTES = 64 * 128, SLOT_BYTES = 16 * 128, STAGE_BYTES = (A_BOXES + B_BOXES) * BOX_BYTES;
constexpr int IN_SLOTS = JOB == GLU_BACKWARD ? 2 : JOB == POLYNOMIAL, OUT_SLOTS = 2;
constexpr int WARP_BYTES = (IN_SLOTS + OUT_SLOTS) * SLOT_BYTES;
constexpr int STAGES = (SHARED_BYTES - 1024 - 8 * WARP_BYTES) / STAGE_BYTES;
constexpr int SCALE_WARPS = 3, SCALE_BYTES = 128 + 2 * 256;  // an exponent for a's rows, bfloat16 for b's
static_assert(!BLOCKWISE || !ALTERNATE && STAGES >= SCALE_WARPS);
static_assert(!BLOCKWISE || STAGES * (STAGE_BYTES + SCALE_BYTES) + 8 * WARP_BYTES + 384 <= SHARED_BYTES);

// Tiles claimed, and pairs that have finished. The last pair clears both, which saves a launch to do that.
__device__ u32 COUNTERS[STREAMS][2];

struct Problem {
  Matrix a, b, out, second_out, saved;
  const int* ends;
  u64 counters;  // the launching stream's place in COUNTERS
  const void *a_scales, *b_scales;  // floats, or with BLOCKWISE the exponents that blockwise.py describes
  u8 *out_scales, *second_scales;
  const float* row_weights;
  float *row_sums, alpha, beta, gamma;
  int first_group, last_group, m, n, k;  // the groups' rows stand in for m, or for k in an outer product
};

// Shared memory: the stages, each warp's slots, barriers, tickets and scales. Also a warp's place in it.
struct Ring {
  u32 base, stage = 0, lap = 0;
  DEVICE u32 slots(int warp) { return base + STAGES * STAGE_BYTES + warp * WARP_BYTES; }
  DEVICE Barrier barriers() { return {slots(8)}; }
  DEVICE Barrier filled() { return barriers()[stage]; }
  DEVICE Barrier emptied() { return barriers()[STAGES + stage]; }
  DEVICE Barrier slots_filled(int warp) { return barriers()[2 * STAGES + warp]; }
  DEVICE Barrier ticket_sent(u32 i) { return barriers()[2 * STAGES + 8 + i % TICKETS]; }
  DEVICE u32 ticket(u32 i) { return slots(8) + 320 + i % TICKETS * 4; }
  DEVICE u32 scales() { return slots(8) + 384 + stage * SCALE_BYTES; }
  DEVICE void advance() { if (++stage == STAGES) stage = 0, lap ^= 1; }
  DEVICE void skip(u32 steps) { stage += steps, lap ^= stage / STAGES & 1, stage %= STAGES; }
};

// Row r of a lower triangle takes r / 2 + 1 pairs of tiles.
static_assert(ALTERNATE || !MIRRORED);
DEVICE u32 pairs_above(u32 row) { return (row + 1) * (row + 1) / 4; }
DEVICE u32 row_of_pair(u32 pair) { return u32(fast_sqrt(4 * pair + 3.5f)) - 1; }

// Walks over the tiles of this block. Every warp keeps its own copy.
struct Tile {
  int group, start, end, row, column, steps;
  int taken = 0, before = 0, count = 0, down, across;

  DEVICE Tile(const Problem& p)
      : group(p.first_group - 1), end(uniform(group < 0 ? 0 : __ldg(p.ends + group))),
        across((p.n - 1) / (TILE_N * PAIR_N) + 1) {}

  DEVICE bool next(const Problem& p, Ring& ring) {
    int index = blockIdx.x / 2;
    if (taken) {
      ring.ticket_sent(taken - 1).wait((taken - 1) / TICKETS % 2);
      PTX("ld.shared.b32 %0, [%1];" : "=r"(index) : "r"(ring.ticket(taken - 1)));
    }
    for (taken++, index = uniform(index); index >= before + count;) {
      if (group++ == p.last_group) return false;
      before += count, start = end, end = uniform(__ldg(p.ends + group));
      down = end == start ? 0 : ((OUTER ? p.m : end - start) - 1) / (TILE_M * PAIR_M) + 1;
      count = MIRRORED ? pairs_above(down) : down * across;
    }
    u32 place = index - before, band = (MIRRORED ? row_of_pair(place) : place / across) / BAND * BAND;
    place -= MIRRORED ? pairs_above(band) : band * across;
    u32 height = min(BAND, down - band), i = place % height, j = place / height;
    if (MIRRORED && j >= band / 2) {  // the band's triangular end
      place -= band / 2 * height, i = row_of_pair(place), j = band / 2 + place - pairs_above(i);
    }
    row = (OUTER ? 0 : start) + ((band + i) * PAIR_M + blockIdx.x % PAIR_M) * TILE_M;
    column = (j * PAIR_N + blockIdx.x % PAIR_N) * TILE_N;
    steps = ((OUTER ? end - start : p.k) - 1) / TILE_K + 1;
    return true;
  }
};

// A box of an operand whose rows, from start to end, are summed over. wgmma cannot transpose FP8, so there
// the operand comes as transposed blocks of 128 rows: see transpose in _triton/fp8.py.
DEVICE Box summed_rows(int group, int start, int end, int step, int column, int width) {
  int block = start / TILE_K + group + step;
  return FP8 ? Box(block * width + column, 0, (block + 1) * width) : Box(start + step * TILE_K, column, end);
}

DEVICE Box a_box(const Problem& p, const Tile& t, int step, int i) {
  if (OUTER) return summed_rows(t.group, t.start, t.end, step, t.row + 64 * i, p.m);
  return Box(t.row + 64 * i, step * TILE_K, t.end);
}

DEVICE Box b_box(const Problem& p, const Tile& t, int step, int i) {
  int column = t.column + 64 * i % TILE_N, matrix = t.group - p.first_group;
  if (OUTER) return summed_rows(t.group, t.start, t.end, step, column, p.n);
  if (B_ROWS_SUMMED) return summed_rows(matrix, matrix * p.k, (matrix + 1) * p.k, step, column, p.n);
  if (JOB == GLU) matrix = 2 * matrix + 64 * i / TILE_N;  // a gate column and its up column meet in one lane
  return Box(matrix * p.n + column, step * TILE_K, (matrix + 1) * p.n);
}

DEVICE u64 counters(const Problem& p) { return __cvta_generic_to_global(COUNTERS[p.counters]); }

DEVICE void load_tiles(const Problem& p, Ring ring) {
  for (Tile t(p); t.next(p, ring);) {
    bool claims = blockIdx.x % 2 == 0 && threadIdx.x == 0;
    int claim = 0;  // asked for now and read after the loads, which hides its latency
    if (claims)
      PTX("atom.relaxed.gpu.global.inc.u32 %0, [%1], 0x7fffffff;" : "=r"(claim) : "l"(counters(p)));
    _Pragma("unroll 1") for (int step = 0; step < t.steps; step++, ring.advance()) {
      ring.emptied().wait(ring.lap ^ 1);
      if (!elected()) continue;
      u32 a = ring.base + ring.stage * STAGE_BYTES, b = a + A_BOXES * BOX_BYTES;
      ring.filled().expect(STAGE_BYTES);
      UNROLL for (int j = 0, i = blockIdx.x % PAIR_N; j < A_BOXES / PAIR_N; j++, i += PAIR_N)
        p.a.load(a_box(p, t, step, i), a + i * BOX_BYTES, ring.filled(), PAIR_N == 2);
      UNROLL for (int j = 0, i = blockIdx.x % PAIR_M; j < B_BOXES / PAIR_M; j++, i += PAIR_M)
        p.b.load(b_box(p, t, step, i), b + i * BOX_BYTES, ring.filled(), PAIR_M == 2);
    }
    if (claims) UNROLL for (int block = 0; block < 2; block++)
      ring.ticket_sent(t.taken - 1).send_to(block, ring.ticket(t.taken - 1), gridDim.x / 2 + claim);
    __syncwarp();
  }
  if (blockIdx.x % 2 == 0 && threadIdx.x == 0) {
    u32 others = gridDim.x / 2 - 1, finished;
    PTX("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(finished)
        : "l"(counters(p) + 4), "r"(others));
    if (finished == others) COUNTERS[p.counters][0] = 0;
  }
  __syncwarp();
}

// The warps take the steps in turn, so each has three steps' time for its loads. Rows and columns beyond the
// matrix repeat its last ones.
DEVICE void load_scales(const Problem& p, Ring ring, int turn) {
  u32 lane = threadIdx.x % 32;
  for (Tile t(p); t.next(p, ring);) {
    _Pragma("unroll 1") for (int step = 0; step < t.steps; step++, ring.advance()) {
      if (turn-- > 0) continue;
      turn = SCALE_WARPS - 1;
      u64 block = OUTER ? t.start / TILE_K + t.group + step : step;
      const u8 *a = (const u8*)p.a_scales + block * p.m, *b = (const u8*)p.b_scales;
      u32 rows = 0, columns[OUTER ? 4 : 1];
      UNROLL for (int i = 0; i < 4; i++)
        rows |= __ldg(a + min(t.row + 4 * int(lane) + i, (OUTER ? p.m : t.end) - 1)) << 8 * i;
      // Each column's scale over the next step's, in the order in which the teams' lanes hold their sums.
      if (OUTER) UNROLL for (int i = 0; i < 4; i++) {
        const u8* at = b + block * p.n + min(t.column + int(lane / 4 * 32 + i * 8 + lane % 4 * 2), p.n - 2);
        columns[i] = load_powers(at);
        if (step + 1 < t.steps) columns[i] = divide_powers(columns[i], load_powers(at + p.n));
      } else {
        int across = (p.n + 127) / 128, matrix = t.group - p.first_group, at = t.column / 128;
        if (JOB == GLU) matrix = 2 * matrix + lane % 2;
        else at += lane % 2;
        columns[0] = __ldg(b + (matrix * across + min(at, across - 1)) * t.steps + step) << 23;
      }
      ring.emptied().wait(ring.lap ^ 1);
      PTX("st.shared.b32 [%0], %1;" ::"r"(ring.scales() + 4 * lane), "r"(rows));
      UNROLL for (int i = 0; i < (OUTER ? 4 : 1); i++)
        PTX("st.shared.b32 [%0], %1;"
            ::"r"(ring.scales() + 128 + (OUTER ? 16 : 4) * lane + 4 * i), "r"(columns[i]));
      __syncwarp();
      if (lane == 0) ring.filled().arrive();
    }
  }
}

using Sums = float[B_BOXES * 32];  // a lane's share of 64 rows of the tile

// Named barrier 1 + team is that team's turn.
DEVICE void multiply(Sums (&sums)[TEAM_BOXES], int steps, int team, Ring& ring) {
  int lane = threadIdx.x % 32;
  Barrier previous{};
  if (ALTERNATE) PTX("bar.sync %0, 256;" ::"r"(1 + team));
  _Pragma("unroll 1") for (int step = 0; step < steps; step++, ring.advance()) {
    u32 a = (ring.base & 0x3ffff) / 16 + uniform(ring.stage) * (STAGE_BYTES / 16);
    u32 b = a + A_BOXES * BOX_BYTES / 16;
    ring.filled().wait(ring.lap);
    PTX("wgmma.fence.sync.aligned;" ::);
    UNROLL for (int quarter = 0; quarter < 4; quarter++)
      UNROLL for (int m = 0; m < TEAM_BOXES; m++)
        WGMMA(sums[m], operand(a + (ALTERNATE ? m : team) * BOX_BYTES / 16, OUTER && !FP8, quarter),
              operand(b, B_ROWS_SUMMED && !FP8, quarter), step + quarter);
    PTX("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::);
    if (step > 0 && lane < 2) previous.arrive_in(lane);
    previous = ring.emptied();
  }
  if (ALTERNATE) PTX("bar.arrive %0, 256;" ::"r"(2 - team));
  PTX("wgmma.wait_group.sync.aligned 0;" ::);
  for (Sums& part : sums)
    UNROLL for (float& sum : part) PTX("" : "+f"(sum) :);  // no read may move above the wait
  if (lane < 2) previous.arrive_in(lane);
}

#if BLOCKWISE
DEVICE void rescale(float* sums, const u32 (&pairs)[16]) {
  UNROLL for (int i = 0; i < 64; i++) sums[i] *= unpack(pairs[i / 4], i % 2);
}

// The tensor cores keep only about 14 bits of an FP8 sum, and a step has scales of its own. So each half of
// the tile is multiplied into `part`, and is then added to the sums, with one instruction for each.
//
// In an outer product every column has a scale too. The sums are then held in units of that scale, and move
// to the next step's units while the other half multiplies. Powers of two make that exact.
DEVICE void multiply_blockwise(Sums& sums, int steps, int warp, Ring& ring) {
  u32 lane = threadIdx.x % 32, team = warp / 4, pairs[16] = {};
  float part[64];
  UNROLL for (float& sum : sums) sum = 0;
  _Pragma("unroll 1") for (int left = steps; left > 0; left--) {
    u32 a = (ring.base & 0x3ffff) / 16 + uniform(ring.stage) * (STAGE_BYTES / 16);
    u32 b = a + A_BOXES * BOX_BYTES / 16, scales = ring.scales(), exponents[2];
    Barrier emptied = ring.emptied();
    ring.filled().wait(ring.lap);
    UNROLL for (int half = 0; half < 2; half++) {
      PTX("wgmma.fence.sync.aligned;" ::);
      UNROLL for (int quarter = 0; quarter < 4; quarter++)
        WGMMA(part, operand(a + team * BOX_BYTES / 16, false, quarter),
              operand(b + half * 2 * BOX_BYTES / 16, false, quarter), quarter);
      PTX("wgmma.commit_group.sync.aligned;" ::);
      if (half == 0) UNROLL for (int i = 0; i < 2; i++)
        PTX("ld.shared.u8 %0, [%1];" : "=r"(exponents[i]) : "r"(scales + 16 * warp + lane / 4 + 8 * i));
      float factors[2], of_b = 1;
      if (OUTER) {
        rescale(sums + 64 * (1 - half), pairs);
        ring.filled().wait(ring.lap);  // returns at once, but keeps the assembler from delaying the above
        UNROLL for (int i = 0; i < 16; i += 4)
          PTX("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
              : FOUR("=r") : "r"(scales + 128 + 256 * half + 16 * i + lane % 4 * 16));
      } else {
        PTX("ld.shared.f32 %0, [%1];" : "=f"(of_b) : "r"(scales + 128 + 4 * half));
      }
      UNROLL for (int i = 0; i < 2; i++) factors[i] = __uint_as_float(exponents[i] << 23) * of_b;
      if (half == 1) ring.advance();
      PTX("wgmma.wait_group.sync.aligned 0;" ::);
      UNROLL for (float& x : part) PTX("" : "+f"(x) :);  // no read may move above the wait
      if (half == 1 && lane < 2) emptied.arrive_in(lane);
      UNROLL for (int i = 0; i < 64; i++)
        sums[64 * half + i] = fmaf(part[i], factors[i / 2 % 2], sums[64 * half + i]);
    }
  }
  if (OUTER) rescale(sums + 64, pairs);
}
#endif

struct Capped {
  float value, slope;
  DEVICE Capped(float x, float cap) {  // a cap of 0 is none
    float t = cap ? fast_tanh(x * (1 / cap)) : 0;
    value = cap ? cap * t : x, slope = 1 - t * t;
  }
};

struct Glu {
  float value, by_gate, by_up;
  DEVICE Glu(float gate, float up) {
    Capped g(gate, GATE_CAP), u(up, UP_CAP);
    float sigmoid = .5f * fast_tanh(.5f * gate) + .5f, gated = g.value * sigmoid;
    value = gated * u.value;
    by_gate = ((g.slope - gated) * sigmoid + gated) * u.value, by_up = gated * u.slope;
  }
};

// 16 rows by 64 columns of a group's output, which lies in the rows from base to end.
struct Piece {
  int base, row, column, end;
  DEVICE Box box(int shift = 0) { return Box(base + row, column + shift, end); }
};

// One warp's way from its sums to memory, a piece at a time.
struct Epilogue {
  const Problem& p;
  u32 slots;
  Barrier fetched;
  u32 sent = 0, fetches = 0;

  template <class Write> DEVICE void send(const Matrix& to, Box at, Write write) {
    u32 slot = slots + (IN_SLOTS + sent++ % OUT_SLOTS) * SLOT_BYTES;
    if (elected()) PTX("cp.async.bulk.wait_group.read %0;" ::"n"(OUT_SLOTS - 1));
    __syncwarp();
    write(slot);
    fence_for_tma();
    if (elected()) to.store(at, slot, JOB == ADD || JOB == ADD_OUTER);
  }
  DEVICE void send(const Matrix& to, Box at, const Fragment& x) {
    send(to, at, [&](u32 slot) { x.write(slot); });
  }

  // 128 columns, which end with those `at`, go out in FP8 with a scale for each row.
  DEVICE void send_scaled(const Matrix& to, u8* scales, Piece at, int shift, const Fragment (&x)[2]) {
    float factors[2];
    UNROLL for (int i = 0; i < 2; i++) {
      float largest = largest_in_row(x, i);
      u32 exponent = scale_exponent(largest);
      int row = at.base + at.row + 8 * i + threadIdx.x % 32 / 4;
      if (row < at.end && threadIdx.x % 4 == 0) scales[u64((at.column + shift) / 128) * p.m + row] = exponent;
      factors[i] = fmaf(largest, 0, __uint_as_float(254 - exponent << 23));  // NaN, if that was not finite
    }
    send(to, at.box(shift - 64), [&](u32 slot) { write_e4m3(slot, x, factors); });
  }

  // Starts to load what `saved` holds for one of the tile's pieces.
  DEVICE void fetch(const Tile& t, int top, int piece) {
    if (piece == TEAM_BOXES * B_BOXES || !elected()) return;
    fetched.expect(IN_SLOTS * SLOT_BYTES);
    UNROLL for (int i = 0; i < IN_SLOTS; i++) {
      Box at(top + piece / B_BOXES * 64, t.column + piece % B_BOXES * 64 + i * p.n, t.end);
      p.saved.load(at, slots + i * SLOT_BYTES, fetched);
    }
  }

  DEVICE void add_floats(Piece at, const float* x) {
    UNROLL for (int i = 0; i < 2; i++)
      send(p.out, Box(at.base + at.row, at.column + 32 * i, at.end),
           [&](u32 slot) { write_floats(slot, x + 16 * i); });
  }

  DEVICE void store(Piece at, const float* x) {
    Fragment out;
    UNROLL for (int i = 0; i < 16; i++) out.pairs[i] = pack(x[2 * i], x[2 * i + 1]);
    if (MIRRORED && at.column / TILE_M > at.row / TILE_M) return;
    send(p.out, at.box(), out);
    if (MIRRORED && at.column / TILE_M < at.row / TILE_M)
      send(p.second_out, Box(at.base + at.column, at.row, at.end),
           [&](u32 slot) { out.write_transposed(slot); });
  }

  DEVICE void add_lower_powers(Piece at, float* x, const Fragment& a) {
    int diagonal = at.row + threadIdx.x % 32 / 4 - at.column - threadIdx.x % 4 * 2;
    UNROLL for (int i = 0; i < 32; i++) {
      bool on_diagonal = diagonal == i / 4 * 8 + i % 2 - i / 2 % 2 * 8;
      x[i] += p.beta * unpack(a.pairs[i / 2], i % 2) + (on_diagonal ? p.gamma : 0);
    }
  }

  // Leaves the weighted activation in x. Both passes compute it from the rounded gate and up values.
  DEVICE void activate(Piece at, float* x, Fragment& gate, Fragment& up, const float* weights, float* dots) {
    UNROLL for (int i = 0; i < 16; i++) {
      float &x0 = x[2 * i], &x1 = x[2 * i + 1], weight = weights[i % 2];
      u32 &g = gate.pairs[i], &u = up.pairs[i];
      if (JOB == GLU) g = pack(x0, x1), u = pack(x[TILE_N / 2 + 2 * i], x[TILE_N / 2 + 2 * i + 1]);
      Glu y0(unpack(g, 0), unpack(u, 0)), y1(unpack(g, 1), unpack(u, 1));
      if (JOB == GLU_BACKWARD) {
        dots[i % 2] = fmaf(x0, y0.value, fmaf(x1, y1.value, dots[i % 2]));
        x0 *= weight, x1 *= weight;
        g = pack(x0 * y0.by_gate, x1 * y1.by_gate), u = pack(x0 * y0.by_up, x1 * y1.by_up);
      }
      x0 = weight * y0.value, x1 = weight * y1.value;
    }
    if (!BLOCKWISE) store(at, x);
    if (!BLOCKWISE || JOB == GLU) send(p.second_out, at.box(), gate), send(p.second_out, at.box(p.n), up);
  }

  // What the next GEMM reads is quantised here, once two pieces have made a block.
  DEVICE void quantise(Piece at, int half, const float* x, const Fragment* saved, Fragment (&held)[3][2]) {
    UNROLL for (int i = 0; i < 16; i++) held[0][half].pairs[i] = pack(x[2 * i], x[2 * i + 1]);
    held[1][half] = saved[0], held[2][half] = saved[1];
    if (half == 0) return;
    send_scaled(p.out, p.out_scales, at, 0, held[0]);
    if (JOB == GLU_BACKWARD) UNROLL for (int i = 0; i < 2; i++)
      send_scaled(p.second_out, p.second_scales, at, i * p.n, held[1 + i]);
  }

  DEVICE void finish(const Tile& t, int top, int m, Sums& sums, const float* weights) {
    int base = OUTER ? (t.group - p.first_group) * p.m : t.start, end = OUTER ? base + p.m : t.end;
    int row = top + 64 * m;
    float row_sums[2] = {};
    Fragment held[3][2];
    UNROLL for (int piece = 0; piece < TILE_N / 64; piece++) {
      int column = t.column + 64 * piece;
      Piece at{base, OUTER ? row : row - base, column, column < p.n ? end : 0};
      float* x = sums + 32 * piece;
      Fragment saved[2];
      if (IN_SLOTS) {
        fetched.wait(fetches++ % 2);
        UNROLL for (int i = 0; i < IN_SLOTS; i++) saved[i].read(slots + i * SLOT_BYTES);
        fence_for_tma();
        fetch(t, top, m * B_BOXES + piece + 1);
      }
      if (JOB == POLYNOMIAL) add_lower_powers(at, x, saved[0]);
      if (JOB == ADD_OUTER) add_floats(at, x);
      else if (GATED) activate(at, x, saved[0], saved[1], weights, row_sums);
      else store(at, x);
      if (GATED && BLOCKWISE) quantise(at, piece % 2, x, saved, held);
    }
    if (JOB == GLU_BACKWARD) UNROLL for (int i = 0; i < 2; i++) {
      float sum = row_sums[i] + __shfl_xor_sync(~0u, row_sums[i], 1);
      sum += __shfl_xor_sync(~0u, sum, 2);
      int mine = row + 8 * i + threadIdx.x % 32 / 4;
      if (mine < t.end && t.column < p.n) p.row_sums[u64(t.column / TILE_N) * p.m + mine] = sum;
    }
  }
};

DEVICE void compute_tiles(const Problem& p, Ring ring, int warp) {
  int team = warp / 4, turn = 0;
  Epilogue epilogue{p, ring.slots(warp), ring.slots_filled(warp)};
  if (ALTERNATE && team == 1) PTX("bar.arrive 1, 256;" ::);
  for (Tile t(p); t.next(p, ring); turn ^= 1) {
    if (ALTERNATE && turn != team) {
      ring.skip(t.steps);
      continue;
    }
    // What the epilogue needs is requested first, and arrives during the multiplication.
    int top = t.row + 16 * (ALTERNATE ? warp % 4 : warp);
    float weights[2 * TEAM_BOXES] = {}, scales[2 * TEAM_BOXES];
    float b_scale = FP8 && SCALED ? __ldg((const float*)p.b_scales) : p.alpha;
    if (IN_SLOTS) epilogue.fetch(t, top, 0);
    UNROLL for (int i = 0; i < 2 * TEAM_BOXES; i++) {
      int row = min(top + i / 2 * 64 + i % 2 * 8 + int(threadIdx.x % 32 / 4), t.end - 1);
      if (GATED) weights[i] = __ldg(p.row_weights + row);
      scales[i] = FP8 && SCALED ? __ldg((const float*)p.a_scales + (OUTER ? 0 : row)) : 1;
    }
    Sums sums[TEAM_BOXES];
#if BLOCKWISE
    multiply_blockwise(sums[0], t.steps, warp, ring);
#else
    multiply(sums, t.steps, team, ring);
#endif
    UNROLL for (int m = 0; m < TEAM_BOXES; m++) {
      if (SCALED)
        UNROLL for (int i = 0; i < B_BOXES * 32; i++) sums[m][i] *= scales[2 * m + i / 2 % 2] * b_scale;
      epilogue.finish(t, top, m, sums[m], weights + 2 * m);
    }
  }
  PTX("cp.async.bulk.wait_group 0;" ::);
}

extern "C" __global__ __launch_bounds__(384, 1) __cluster_dims__(2, 1, 1)
void NAME(const __grid_constant__ Problem p) {
  extern __shared__ __align__(1024) char shared[];
  Ring ring{u32(__cvta_generic_to_shared(shared))};
  if (threadIdx.x == 0) {
    for (Ring each = ring; each.lap == 0; each.advance())
      each.filled().init(1 + BLOCKWISE), each.emptied().init(ALTERNATE ? 8 : 16);  // an arrival per warp
    for (int warp = 0; warp < 8; warp++) ring.slots_filled(warp).init(1);
    for (int i = 0; i < TICKETS; i++) ring.ticket_sent(i).init(1);
    PTX("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::);
  }
  sync_cluster();
  int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    PTX("setmaxnreg.dec.sync.aligned.u32 24;" ::);
    if (warp == 0) load_tiles(p, ring);
    else if (BLOCKWISE) load_scales(p, ring, warp - 1);
    sync_cluster();  // a block must outlive its partner's signals to it
  } else {
    PTX("setmaxnreg.inc.sync.aligned.u32 240;" ::);
    compute_tiles(p, ring, warp - 4);
    sync_cluster();
  }
}
