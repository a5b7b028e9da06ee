// Carries a state through a segment, preparing each chunk on the way: `prepare` and a scan in one kernel.
//
// The state stays in registers as [value, key], 64 values to a warp group. By JOB, the kernel finds
//   OUTPUT       the outputs, and the last state if asked
//   STATES       each chunk's entering state and written values, for _backward_sm90.cu
//   TRANSITIONS  the segment's action on a state: a second state carries the identity past values of zero
//   BACK         the gradient that the segment's outputs give to its first state

constexpr bool READS = JOB == OUTPUT || JOB == BACK, STORES = JOB == OUTPUT || JOB == STATES;
constexpr int COPIES = JOB == TRANSITIONS ? 2 : 1;
constexpr u32 K_IN = SPARE, Q_IN = K_IN + TILE, K_OUT = Q_IN + TILE, INCOMING = K_OUT + TILE;
constexpr u32 OUTGOING = INCOMING + TILE, STATE = OUTGOING + TILE, LOWER = JOB == STATES ? Q_IN : STATE;

// sums += rounded state x tile, for all tokens.
DEVICE void read_state(float* sums, const u32* state, u32 tile, bool keep) {
  UNROLL for (int k = 0; k < 8; k++)
    wgmma<64, false>(sums, state + 4 * k, tile + k / 4 * BOX + k % 4 * 32, keep || k > 0);
}

// state += values x tile, summed over the tokens.
DEVICE void write_state(float* state, const u32* values, u32 tile) {
  UNROLL for (int k = 0; k < 4; k++) wgmma<128, true>(state, values + 4 * k, tile + k * BLOCK);
}

extern "C" __global__ __launch_bounds__(256, 1) void NAME(const __grid_constant__ Problem p) {
  Segment segment(p);
  Chunk<READS> c(p, segment.head);
  auto place = [&](int step) { return segment.chunk(JOB == BACK ? segment.steps - 1 - step : step); };
  Barrier inputs_arrived{shared_address(BARRIERS)}, incoming_arrived = inputs_arrived[1];
  // The last two warps see to the incoming and outgoing tiles, and group 0 to the state.
  auto load_incoming = [&](Place at) {
    if (c.warp >= 6 && elected())
      load_box(p.incoming, at.tokens(c.warp & 1), INCOMING + (c.warp & 1) * BOX, incoming_arrived);
  };
  auto store_outgoing = [&](Place at) {
    Box to = JOB == OUTPUT ? at.tokens(c.warp & 1) : at.matrix(CHUNK, 0, c.warp & 1);
    if (STORES && c.warp >= 6 && elected())
      p.outgoing.store(to, shared_address(OUTGOING + (c.warp & 1) * BOX), false);
  };
  if (threadIdx.x == 0) inputs_arrived.init(4 + 2 * READS), incoming_arrived.init(2);
  publish();
  load_inputs<READS>(p, c.warp, place(0), inputs_arrived), load_incoming(place(0));
  u32 logit = load_logit(p, segment, place(0));

  float states[COPIES][64], (&state)[64] = states[0];
  auto key_of = [&](int i) { return i / 4 * 8 + c.column + i % 2; };
  auto value_of = [&](int i) { return 16 * c.warp + c.row + i / 2 % 2 * 8; };
  u64 corner = segment.slot() * (D * D) + (key_of(0) * D + value_of(0));
  auto stored_at = [&](int i) { return (i / 4 * 8 + i % 2) * D + i / 2 % 2 * 8; };
  UNROLL for (int i = 0; i < 64; i++) {
    state[i] = STORES && p.first ? (p.first + corner)[stored_at(i)] : 0;
    if (COPIES == 2) states[COPIES - 1][i] = key_of(i) == value_of(i);
  }
  auto decay = [&](float* state) {
    UNROLL for (int i = 0; i < 64; i += 2) {
      float2 factors = *shared<float2>(VECTOR + 4 * key_of(i));
      state[i] *= factors.x, state[i + 1] *= factors.y;
    }
  };

  inputs_arrived.wait(0);
  c.open(place(0).length(), logit);
  for (int step = 0; step < segment.steps; step++) {
    bool more = step + 1 < segment.steps;
    Place next = place(more ? step + 1 : step);
    c.refresh();
    publish();
    if (more) load_inputs<READS>(p, c.warp, next, inputs_arrived);
    if (step > 0) store_outgoing(place(step - 1));
    logit = load_logit(p, segment, next);
    c.spread();
    UNROLL for (int n = 0; n < 4; n++) {
      c.write_columns(c.k_in + 4 * n, K_IN + c.group * BOX, n);
      if (READS) c.write_columns(c.q_in + 4 * n, Q_IN + c.group * BOX, n);
    }
    if (c.column < 4)
      shared(VECTOR)[16 * c.warp + c.row + 4 * c.column] = c.column ? c.whole_decay(1) : c.whole_decay(0);
    if (JOB == STATES && c.group == 0) await_stores();
    incoming_arrived.wait(step % 2);
    publish();

    u32 incoming[16], rounded[32], values[16];
    float residual[32], out[32];
    auto ready = [&] {
      UNROLL for (int n = 0; n < 4; n++) c.read_columns(incoming + 4 * n, INCOMING + c.group * BOX, n);
      if (JOB == TRANSITIONS) return;
      round_pairs(rounded, state);
      if (JOB == STATES)
        UNROLL for (int n = 0; n < 8; n++) c.write_columns(rounded + 4 * n, STATE + c.group * TILE, n);
      decay(state);
    };
    // What needs neither k_out nor the scores.
    auto start = [&] {
      if (JOB == BACK) {
        begin_products(state, incoming);
        write_state(state, incoming, Q_IN);
        commit_products();
      } else if (STORES) {
        UNROLL for (int i = 0; i < 32; i++) residual[i] = unpack(incoming[i / 2], i % 2);
        begin_products(residual, rounded);
        read_state(residual, rounded, K_IN, true);
        commit_products();
        if (READS) read_state(out, rounded, Q_IN, false), commit_products();
      }
    };
    if (c.group == 0) c.multiply(), c.invert_diagonal(LOWER);
    ready();
    if (READS && c.group == 1) c.multiply();
    if (!READS) start();  // with queries, it measured faster after the solve
    if (JOB == STATES) publish(); else __syncthreads();
    if (more) load_incoming(next);
    if (JOB == STATES && c.group == 0 && elected())
      p.states.store(place(step).state(c.warp), shared_address(STATE + c.warp * BOX), false);
    if (JOB == TRANSITIONS) c.template substitute<false>(LOWER, K_OUT); else c.solve(LOWER, K_OUT);
    if (READS) start();
    if (STORES && c.group == 1) await_stores();
    publish();

    if (STORES) {
      await_products<READS>(residual);
      round_pairs(values, residual);
      begin_products(values, state);
      UNROLL for (int k = 0; k < 4; k++)
        wgmma<64, false>(out, values + 4 * k, SCORES + 32 * k, READS || k > 0);
      write_state(state, values, K_OUT);
    } else if (JOB == BACK) {
      begin_products(rounded);
      UNROLL for (int k = 0; k < 4; k++)
        wgmma<64, true>(residual, incoming + 4 * k, SCORES + k * BLOCK, k > 0);
      read_state(residual, rounded, K_OUT, true);
      commit_products();
      await_products(residual, state);
      round_pairs(values, residual);
      begin_products(values);
      write_state(state, values, K_IN);
    } else {
      UNROLL for (int copy = 0; copy < COPIES; copy++) {
        round_pairs(rounded, states[copy]);
        if (copy == 0) UNROLL for (int i = 0; i < 32; i++) residual[i] = unpack(incoming[i / 2], i % 2);
        begin_products(rounded);
        read_state(residual, rounded, K_IN, copy == 0);
        commit_products();
        if (copy == 0) decay(states[0]);
        await_products(residual);
        if (copy == 1) decay(states[copy]);
        round_pairs(values, residual);
        begin_products(values, states[copy]);
        write_state(states[copy], values, K_OUT);
      }
    }
    commit_products();
    if (more) inputs_arrived.wait((step + 1) % 2);
    c.open(next.length(), logit);  // while the tensor cores finish
    await_products(states[0], states[COPIES - 1]);
    if (STORES) {
      pin(out), round_pairs(values, out);
      UNROLL for (int n = 0; n < 4; n++) c.write_columns(values + 4 * n, OUTGOING + c.group * BOX, n);
    }
  }
  publish();
  store_outgoing(place(segment.steps - 1));
  if (p.last) UNROLL for (int i = 0; i < 64; i++) {
    (p.last + corner)[stored_at(i)] = state[i];
    if (COPIES == 2) (p.transitions + corner)[stored_at(i)] = states[COPIES - 1][i];
  }
  await_stores();
}
