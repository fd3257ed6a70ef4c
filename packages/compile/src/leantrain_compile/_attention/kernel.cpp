// Causal attention in fp32, forward and backward. kernel.py builds and calls it.
//
// A tile of scores has a key in each row and a query in each vector lane. So softmax needs no sums across
// lanes, and keys and values are read where they lie.

#include <atomic>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <immintrin.h>
#include <initializer_list>

namespace {

#ifdef CPU_CAPABILITY_AVX512
constexpr int LANES = 16, PANEL_VECTORS = 4;
#define FUSED_MULTIPLY_ADD _mm512_fmadd_ps
#else
constexpr int LANES = 8, PANEL_VECTORS = 2;
#define FUSED_MULTIPLY_ADD _mm256_fmadd_ps
#endif
constexpr int PANEL_ROWS = 4;
constexpr int64_t TILE = 64;  // queries, and keys

// In a `using`, clang drops the alignment.
typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));

inline Floats& vector_at(float* address) { return *reinterpret_cast<Floats*>(address); }
inline Floats all(float value) { return value - Floats{}; }
inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

// For x <= 0, as 2^n * e^r. NaN stays NaN.
inline Floats exponential(Floats x) {
  const Ints vanishes = x < -87.f;
  x = vanishes ? Floats{} : x;
  const Ints n = __builtin_convertvector(x * 1.44269504f - 0.5f, Ints);
  const Floats whole = __builtin_convertvector(n, Floats);
  const Floats r = FUSED_MULTIPLY_ADD(whole, all(1.90465421e-9f), FUSED_MULTIPLY_ADD(whole, all(-0.693147182f), x));
  constexpr float TAYLOR[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f};
  Floats series = all(1.f / 5040);
  for (const float term : TAYLOR) series = FUSED_MULTIPLY_ADD(series, r, all(term));
  return vanishes ? Floats{} : series * (Floats)((n + 127) << 23);
}

struct Matrix {
  float* data;
  int64_t row_step, column_step = 1;

  float& operator()(int64_t row, int64_t column) const { return data[row * row_step + column * column_step]; }
  Matrix from(int64_t row, int64_t column = 0) const { return {&(*this)(row, column), row_step, column_step}; }
  Matrix transposed() const { return {data, column_step, row_step}; }
};

// The part of a product that fits the registers.
template <bool ADDS, int ROWS, int VECTORS>
inline void multiply_panel(Matrix out, Matrix a, Matrix b, int64_t depth) {
  Floats sums[ROWS][VECTORS] = {};
  for (int64_t k = 0; k < depth; k++)
#pragma GCC unroll 4
    for (int j = 0; j < VECTORS; j++) {
      Floats factor = vector_at(&b(k, 0) + j * LANES);
      asm("" : "+v"(factor));  // in a register: GCC would load it again for each row
#pragma GCC unroll 4
      for (int i = 0; i < ROWS; i++) sums[i][j] = FUSED_MULTIPLY_ADD(all(a(i, k)), factor, sums[i][j]);
    }
#pragma GCC unroll 4
  for (int i = 0; i < ROWS; i++)
#pragma GCC unroll 4
    for (int j = 0; j < VECTORS; j++) {
      Floats& target = vector_at(&out(i, 0) + j * LANES);
      target = ADDS ? target + sums[i][j] : sums[i][j];
    }
}

// out = a @ b, or out += a @ b. The rows of b and out are dense, and consist of whole vectors.
template <bool ADDS, int VECTORS = PANEL_VECTORS>
void multiply(Matrix out, Matrix a, Matrix b, int64_t rows, int64_t columns, int64_t depth) {
  int64_t column = 0;
  for (; column + VECTORS * LANES <= columns; column += VECTORS * LANES) {
    int64_t row = 0;
    for (; row + PANEL_ROWS <= rows; row += PANEL_ROWS)
      multiply_panel<ADDS, PANEL_ROWS, VECTORS>(out.from(row, column), a.from(row), b.from(0, column), depth);
    for (; row < rows; row++)
      multiply_panel<ADDS, 1, VECTORS>(out.from(row, column), a.from(row), b.from(0, column), depth);
  }
  if constexpr (VECTORS > 1)
    multiply<ADDS, VECTORS / 2>(out.from(0, column), a, b.from(0, column), rows, columns - column, depth);
}

void copy(Matrix to, Matrix from, int64_t rows, int64_t columns, float factor = 1) {
  for (int64_t row = 0; row < rows; row++)
    for (int64_t column = 0; column < columns; column++) to(row, column) = factor * from(row, column);
}

struct Tensor {
  float* data;
  int64_t steps[4];

  Matrix at(int64_t head, int64_t token = 0) const {
    return {data + head * steps[1] + token * steps[2], steps[2], steps[3]};
  }
};

struct Call {
  int64_t batch, heads, key_heads, queries, keys, width, parts, threads, scratch_step;
  float* scratch;
  // If the items lie end to end in one row: their queries' bounds, and then their keys'. `queries` is then the most
  // that one has.
  const int32_t* bounds;
  float scale;
  Tensor query, key, value, out, logsumexp, d_out, d_query, d_key, d_value;

  // The call for one item of the batch.
  Call only(int64_t item) const {
    Call one = *this;
    const int32_t* key_bounds = bounds ? bounds + batch + 1 : nullptr;
    if (bounds) {
      one.queries = bounds[item + 1] - bounds[item];
      one.keys = key_bounds[item + 1] - key_bounds[item];
    }
    for (Tensor* tensor : {&one.query, &one.out, &one.logsumexp, &one.d_out, &one.d_query})
      tensor->data += bounds ? bounds[item] * tensor->steps[2] : item * tensor->steps[0];
    for (Tensor* tensor : {&one.key, &one.value, &one.d_key, &one.d_value})
      tensor->data += bounds ? key_bounds[item] * tensor->steps[2] : item * tensor->steps[0];
    return one;
  }

  // So many keys of one item come before its first query's own.
  int64_t prefix() const { return bounds ? keys - queries : 0; }

  int64_t tiles() const { return (queries + TILE - 1) / TILE; }
};

// TILE queries of one head, and one thread's memory for them.
struct Tile {
  const Call& call;
  float* unused;
  const int64_t head, first;
  const int64_t rows = least(TILE, call.queries - first), lanes = (rows + LANES - 1) / LANES * LANES;
  const int64_t width = call.width;
  const int64_t first_key = call.prefix() + first;  // This is the first query's own.
  const int64_t visible_keys = least(first_key + rows, call.keys), key_head = head / (call.heads / call.key_heads);

  Matrix of(const Tensor& tensor) const { return tensor.at(head, first); }

  Matrix zeros(int64_t height, int64_t length) {
    std::memset(unused, 0, height * length * sizeof(float));
    unused += height * length;
    return {unused - height * length, length};
  }

  // A copy with a query in each lane.
  Matrix by_lanes(const Tensor& tensor, float factor = 1) {
    const Matrix packed = zeros(width, lanes);
    copy(packed.transposed(), of(tensor), rows, width, factor);
    return packed;
  }

  Matrix by_rows(const Tensor& tensor, float factor = 1) {
    const Matrix packed = zeros(rows, width);
    copy(packed, of(tensor), rows, width, factor);
    return packed;
  }

  void score(Matrix scores, Matrix query, int64_t start, int64_t count) const {
    multiply<false>(scores, call.key.at(key_head, start), query, count, lanes, width);
    if (start + count > first_key)
      for (int64_t key = 0; key < count; key++)
        for (int64_t lane = 0; lane < start + key - first_key; lane++) scores(key, lane) = -INFINITY;
  }

  void forward() {
    const Matrix query = by_lanes(call.query, call.scale), out = zeros(width, lanes), scores = zeros(TILE, lanes);
    alignas(64) float peaks[TILE], totals[TILE] = {};
    for (float& peak : peaks) peak = -3.4e38f;
    for (int64_t start = 0; start < visible_keys; start += TILE) {
      const int64_t count = least(TILE, visible_keys - start);
      score(scores, query, start, count);
      for (int64_t lane = 0; lane < lanes; lane += LANES) {
        Floats peak = vector_at(peaks + lane), total = {};
        for (int64_t key = 0; key < count; key++) {
          const Floats score = vector_at(&scores(key, lane));
          peak = score > peak ? score : peak;
        }
        for (int64_t key = 0; key < count; key++) {
          Floats& score = vector_at(&scores(key, lane));
          total += score = exponential(score - peak);
        }
        const Floats decay = exponential(vector_at(peaks + lane) - peak);
        for (int64_t d = 0; d < width; d++) vector_at(&out(d, lane)) *= decay;
        vector_at(totals + lane) = vector_at(totals + lane) * decay + total;
        vector_at(peaks + lane) = peak;
      }
      multiply<true>(out, call.value.at(key_head, start).transposed(), scores, width, lanes, count);
    }
    for (int64_t row = 0; row < rows; row++) {
      copy(of(call.out).from(row), out.transposed().from(row), 1, width, 1 / totals[row]);
      of(call.logsumexp)(row, 0) = peaks[row] + std::log(totals[row]);
    }
  }

  void backward(Matrix d_key, Matrix d_value) {
    const Matrix query = by_lanes(call.query, call.scale), query_rows = by_rows(call.query, call.scale);
    const Matrix d_out = by_lanes(call.d_out), d_out_rows = by_rows(call.d_out), out = by_lanes(call.out);
    const Matrix d_query = zeros(width, lanes), weights = zeros(TILE, lanes), d_scores = zeros(TILE, lanes);
    alignas(64) float logsumexps[TILE] = {}, means[TILE] = {};
    copy({logsumexps, 1}, of(call.logsumexp), rows, 1);
    for (int64_t d = 0; d < width; d++)
      for (int64_t lane = 0; lane < lanes; lane += LANES) {
        Floats& mean = vector_at(means + lane);
        mean = FUSED_MULTIPLY_ADD(vector_at(&out(d, lane)), vector_at(&d_out(d, lane)), mean);
      }
    for (int64_t start = 0; start < visible_keys; start += TILE) {
      const int64_t count = least(TILE, visible_keys - start);
      score(weights, query, start, count);
      multiply<false>(d_scores, call.value.at(key_head, start), d_out, count, lanes, width);
      for (int64_t key = 0; key < count; key++)
        for (int64_t lane = 0; lane < lanes; lane += LANES) {
          Floats &weight = vector_at(&weights(key, lane)), &d_score = vector_at(&d_scores(key, lane));
          weight = exponential(weight - vector_at(logsumexps + lane));
          d_score = weight * (d_score - vector_at(means + lane));
        }
      multiply<true>(d_query, call.key.at(key_head, start).transposed(), d_scores, width, lanes, count);
      multiply<true>(d_key.from(start), d_scores, query_rows, count, width, rows);
      multiply<true>(d_value.from(start), weights, d_out_rows, count, width, rows);
    }
    copy(of(call.d_query), d_query.transposed(), rows, width, call.scale);
  }
};

// Threads count themselves: with two OpenMP runtimes in a process, omp_get_thread_num may ask the wrong one.
template <typename Work>
void in_parallel(const Call& call, int64_t tasks, Work work) {
  std::atomic<int64_t> next_thread = 0, next_task = 0;
#pragma omp parallel num_threads(call.threads)
  {
    float* const scratch = call.scratch + next_thread++ * call.scratch_step;
    for (int64_t task = next_task++; task < tasks; task = next_task++) work(task, scratch);
  }
}

}  // namespace

extern "C" void attend(const Call& batch) {
  const int64_t tiles = batch.tiles();
  in_parallel(batch, batch.batch * batch.heads * tiles, [&](int64_t task, float* scratch) {
    const int64_t head = task / tiles, longest_first = tiles - 1 - task % tiles;
    const Call call = batch.only(head / batch.heads);
    if (longest_first < call.tiles()) Tile{call, scratch, head % call.heads, longest_first * TILE}.forward();
  });
}

// Each part of a key head's tiles adds to its own gradients of keys and values, so no order depends on timing.
extern "C" void differentiate(const Call& batch) {
  const int64_t slots = batch.parts * batch.key_heads, group = batch.heads / batch.key_heads;
  in_parallel(batch, batch.batch * slots, [&](int64_t task, float* scratch) {
    const Call call = batch.only(task / slots);
    const int64_t slot = task % slots, part = slot / call.key_heads, key_head = slot % call.key_heads;
    for (int64_t index = 0; index < call.tiles() * group; index++) {
      const int64_t turn = index % (2 * call.parts);  // dealt there and back, since later tiles are longer
      if (least(turn, 2 * call.parts - 1 - turn) == part)
        Tile{call, scratch, key_head * group + index % group, index / group * TILE}.backward(
            call.d_key.at(slot), call.d_value.at(slot));
    }
  });
}
