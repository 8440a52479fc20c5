// Threads and memory, both PyTorch's own.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace fastpref {

constexpr int64_t ceil_div(int64_t size, int64_t step) { return (size + step - 1) / step; }
constexpr int64_t round_up(int64_t size, int64_t step) { return ceil_div(size, step) * step; }

struct Range {
  int64_t first, end;

  int64_t size() const { return end - first; }
};

// One of `parts` even shares of `size` items, cut at multiples of `step`.
constexpr Range share(int64_t size, int64_t part, int64_t parts, int64_t step = 1) {
  const auto cut = [&](int64_t index) { return std::min(ceil_div(size, step) * index / parts * step, size); };
  return {cut(part), cut(part + 1)};
}

// Runs `task(0)` to `task(count - 1)`, in one consecutive run for each thread. `at::parallel_for` is inline, and would
// use this compiler's OpenMP, if it has one. An iterator's loop is compiled into PyTorch, and so uses PyTorch's pool.
inline void in_parallel(int64_t count, c10::function_ref<void(int64_t)> task) {
  if (count == 1) return task(0);
  const at::Tensor indices = at::arange(count, at::kLong);
  const auto run = [&](char** data, const int64_t* strides, int64_t size) {
    for (int64_t i = 0; i < size; ++i) task(*reinterpret_cast<int64_t*>(data[0] + i * strides[0]));
  };
  at::TensorIteratorConfig().add_const_input(indices).build().for_each(run, /*grain_size=*/1);
}

// Runs `task(first, end)` on one even share of `count` items for each thread.
inline void in_parallel_runs(int64_t count, c10::function_ref<void(int64_t, int64_t)> task) {
  const int64_t runs = std::min<int64_t>(at::get_num_threads(), count);
  in_parallel(runs, [&](int64_t run) { task(count * run / runs, count * (run + 1) / runs); });
}

// Faulting in a new output 4 KiB at a time costs up to half as much as the matmul that fills it, so ask for 2 MiB
// pages.
inline void prefer_huge_pages(const at::Tensor& output) {
#if defined(MADV_HUGEPAGE)
  constexpr int64_t HUGE_PAGE = 2 << 20;
  const auto address = reinterpret_cast<int64_t>(output.storage().data());
  const int64_t first = round_up(address, HUGE_PAGE), size = address + output.storage().nbytes() - first;
  if (size >= HUGE_PAGE) madvise(reinterpret_cast<void*>(first), size / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
#endif
}

inline at::Tensor scratch(at::IntArrayRef shape, at::ScalarType dtype) {
  at::Tensor tensor = at::empty(shape, dtype);
  prefer_huge_pages(tensor);
  return tensor;
}

}  // namespace fastpref
