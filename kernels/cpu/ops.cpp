// The CPU kernels as the operators `torch.ops.fastpref_cpu.*`. This is the only file that is compiled.
#include <torch/library.h>

#include "divergence_grads.h"
#include "logit_grads.h"
#include "matmul.h"
#include "scan.h"
#include "scan_both.h"
#include "sparse.h"
#include "top.h"

namespace fastpref {
namespace {

using at::Tensor;
using MaybeTensor = const std::optional<Tensor>&;
using MaybeNumber = std::optional<double>;

// The rows of a float32 table, as structures.
template <class Row>
Row* rows_of(const Tensor& table) {
  TORCH_CHECK(table.is_contiguous() && table.nbytes() == table.size(0) * sizeof(Row), "Expected a dense table");
  return reinterpret_cast<Row*>(const_cast<float*>(table.const_data_ptr<float>()));
}

const int64_t* integers(const Tensor& tensor) {
  TORCH_CHECK(tensor.is_contiguous(), "Expected contiguous indices");
  return tensor.const_data_ptr<int64_t>();
}

Matrix output(const Tensor& tensor) {
  prefer_huge_pages(tensor);
  return Matrix::of(tensor);
}

Matrix output(MaybeTensor tensor) { return tensor ? output(*tensor) : Matrix{}; }

Head head_of(const Tensor& weight, MaybeTensor bias, int64_t start, double out_scale, MaybeNumber tanh_scale) {
  return {Matrix::of(weight), bias ? rows_of<float>(*bias) : nullptr, start, float(out_scale), tanh_scale};
}

// A head and its tokens, as `_operands` gives them in the backend.
using Arguments = std::tuple<Tensor, std::optional<Tensor>, int64_t, double, MaybeNumber, Tensor, Tensor, int64_t>;

Operands operands_of(const Arguments& arguments, MaybeTensor state = {}) {
  const auto& [weight, bias, start, out_scale, tanh_scale, hidden, labels, route] = arguments;
  return {head_of(weight, bias, start, out_scale, tanh_scale), Matrix::of(hidden), integers(labels),
          state ? rows_of<SoftmaxState>(*state) : nullptr, Route(route)};
}

void start_states_op(const Arguments& arguments, const Tensor& state) { start_states(operands_of(arguments, state)); }

void scan_op(const Arguments& arguments, const Tensor& state, bool stats, MaybeTensor exp_logits,
             MaybeTensor products) {
  Scan(operands_of(arguments, state), stats, output(exp_logits).transposed(), output(products)).run();
}

void scan_top_op(const Arguments& arguments, const Tensor& state, const Tensor& raw, const Tensor& ids) {
  const Operands operands = operands_of(arguments, state);
  TopLogits top(operands, raw.size(1));
  Scan(operands, false, {}, {}).run([&](const Tile& tile, int64_t part) { top.offer(tile, part); });
  top.write(raw.data_ptr<float>(), ids.data_ptr<int64_t>());
}

void scan_both_op(const Arguments& policy_arguments, const Arguments& ref, int64_t kind, MaybeTensor sums,
                  MaybeTensor stored) {
  const Operands policy = operands_of(policy_arguments);
  if (stored) prefer_huge_pages(*stored);
  ScanBoth scan(policy, operands_of(ref), Kind(kind),
                stored ? std::optional(Store(*stored, policy.hidden.dtype, Kind(kind))) : std::nullopt);
  scan.run();
  if (sums) scan.merge_into(Matrix::of(*sums));
}

void mixture_sums_op(const Tensor& stored, at::ScalarType inputs, const Tensor& state, double beta,
                     const Tensor& sums) {
  mixture_sums(Store(stored, inputs, Kind::jsd), Matrix::of(state), beta, Matrix::of(sums));
}

void divergence_grads_op(const Arguments& arguments, int64_t kind, double beta, const Tensor& state,
                         const Tensor& terms, const Tensor& stored, const Tensor& out) {
  const Operands policy = operands_of(arguments);
  divergence_grads(policy, Kind(kind), beta, Store(stored, policy.hidden.dtype, Kind(kind)), Matrix::of(state),
                   Matrix::of(terms), output(out).transposed());
}

void logit_grads_op(const Arguments& arguments, const Tensor& state, const Tensor& terms, const Tensor& out) {
  logit_grads(operands_of(arguments, state), rows_of<GradientTerms>(terms), output(out).transposed());
}

void exp_to_grads_op(const Tensor& state, const Tensor& terms, double out_scale, const Tensor& stored,
                     const Tensor& out) {
  exp_to_grads(rows_of<SoftmaxState>(state), rows_of<GradientTerms>(terms), out_scale, Matrix::of(stored).transposed(),
               output(out).transposed());
}

Tensor gather_logits_op(const Tensor& weight, MaybeTensor bias, int64_t start, double out_scale, MaybeNumber tanh_scale,
                        const Tensor& hidden, const Tensor& ids) {
  const Head head = head_of(weight, bias, start, out_scale, tanh_scale);
  Tensor out = at::empty(ids.sizes(), at::kFloat);
  gather_logits(head, Matrix::of(hidden), integers(ids), ids.size(1), out.data_ptr<float>());
  return out;
}

void sparse_multiply_into_op(const Tensor& out, const Tensor& offsets, const Tensor& index, const Tensor& values,
                             const Tensor& dense, bool add) {
  sparse_multiply_into(output(out), {integers(offsets), integers(index), rows_of<float>(values)}, Matrix::of(dense),
                       add);
}

void multiply_into_op(const Tensor& out, const Tensor& a, const Tensor& b, bool add, int64_t route,
                      int64_t scratch_bytes) {
  multiply_into(output(out), Matrix::of(a), Matrix::of(b), add, Route(route), scratch_bytes);
}

// `out[index] = source * factors[:, None]`. In place, a factor of exactly 1 moves nothing.
void scale_rows_op(const Tensor& source, const Tensor& factors, const Tensor& out, MaybeTensor index) {
  const Matrix from = Matrix::of(source), to = output(out);
  const auto factor = factors.accessor<const float, 1>();
  const int64_t* targets = index ? integers(*index) : nullptr;
  in_parallel(from.rows, [&](int64_t i) {
    const Matrix row = from.row(i), target = to.row(targets ? targets[i] : i);
    if (row.data != target.data || factor[i] != 1) scale_row(row, factor[i], target);
  });
}

// `out[targets] = source[index]`, a column at a time, because a column is contiguous.
void copy_rows_op(const Tensor& source, const Tensor& index, const Tensor& out, const Tensor& targets) {
  const Matrix from = Matrix::of(source), to = output(out);
  const int64_t *read = integers(index), *written = integers(targets), count = index.size(0);
  with_type(from.dtype, [=]<class T>(T) {
    in_parallel_runs(from.columns, [=](int64_t first, int64_t end) {
      for (int64_t j = first; j < end; ++j) {
        for (int64_t i = 0; i < count; ++i) *to.at<T>(written[i], j) = *from.at<T>(read[i], j);
      }
    });
  });
}

}  // namespace

TORCH_LIBRARY(fastpref_cpu, library) {
  library.def("start_states", start_states_op);
  library.def("scan", scan_op);
  library.def("scan_top", scan_top_op);
  library.def("scan_both", scan_both_op);
  library.def("mixture_sums", mixture_sums_op);
  library.def("divergence_grads", divergence_grads_op);
  library.def("logit_grads", logit_grads_op);
  library.def("exp_to_grads", exp_to_grads_op);
  library.def("gather_logits", gather_logits_op);
  library.def("sparse_multiply_into", sparse_multiply_into_op);
  library.def("multiply_into", multiply_into_op);
  library.def("copy_rows", copy_rows_op);
  library.def("scale_rows", scale_rows_op);
}

}  // namespace fastpref
