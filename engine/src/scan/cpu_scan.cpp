// Highway compiles the kernels once for each instruction set. They need the default floating-point
// mode: no flushing to zero.

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <limits>
#include <type_traits>

#include "scan/backends.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "scan/cpu_scan.cpp"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace spikeguard::scanning::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

template <class Format>
using Reals = hn::ScalableTag<typename Format::Real>;
template <class Format>
using Vector = hn::Vec<Reals<Format>>;

// Elsewhere Highway may convert fp16 in software, where it truncates and reads an infinity or a
// NaN as a number of 65536 or more.
template <class Format>
constexpr bool converts_exactly = !std::is_same_v<Format, Fp16> || HWY_TARGET <= HWY_AVX2;

template <class Format>
constexpr typename Format::Real largest =
    std::is_same_v<Format, Fp16> ? 65504 : std::numeric_limits<typename Format::Real>::max();

template <class Lane>
HWY_INLINE Lane* lanes_at(std::byte* data) {
  return reinterpret_cast<Lane*>(data);
}

// Elements travel in pairs of vectors, because one load of bf16 fills two.
template <class Format>
HWY_INLINE std::size_t pair_bytes() {
  return 2 * hn::Lanes(Reals<Format>()) * sizeof(typename Format::Bits);
}

template <class Format>
HWY_INLINE void load_pair(std::byte* data, Vector<Format>& first, Vector<Format>& second) {
  const Reals<Format> reals;
  if constexpr (std::is_same_v<Format, Bf16>) {
    const hn::RebindToUnsigned<decltype(reals)> words;
    const auto both = hn::LoadU(words, lanes_at<std::uint32_t>(data));
    first = hn::BitCast(reals, hn::ShiftLeft<16>(both));
    second = hn::BitCast(reals, hn::And(both, hn::Set(words, 0xffff'0000)));
  } else if constexpr (std::is_same_v<Format, Fp16>) {
    const hn::Rebind<hwy::float16_t, decltype(reals)> halves;
    // As integers, since Highway takes a pointer to float16_t to be aligned.
    const hn::Rebind<std::uint16_t, decltype(reals)> bits;
    const auto* from = lanes_at<std::uint16_t>(data);
    first = hn::PromoteTo(reals, hn::BitCast(halves, hn::LoadU(bits, from)));
    second = hn::PromoteTo(reals, hn::BitCast(halves, hn::LoadU(bits, from + hn::Lanes(reals))));
  } else {
    const auto* from = lanes_at<typename Format::Real>(data);
    first = hn::LoadU(reals, from);
    second = hn::LoadU(reals, from + hn::Lanes(reals));
  }
}

// Bf16::encode, with the result in the upper half of each word.
HWY_INLINE auto round_to_bf16(Vector<Bf16> values) {
  const hn::RebindToUnsigned<Reals<Bf16>> words;
  const auto wide = hn::BitCast(words, values);
  const auto odd = hn::And(hn::ShiftRight<16>(wide), hn::Set(words, 1));
  const auto rounded = hn::Add(hn::Add(wide, odd), hn::Set(words, 0x7fff));
  return hn::IfThenElse(hn::RebindMask(words, hn::IsNaN(values)),
                        hn::Set(words, std::uint32_t{Bf16::quiet_nan} << 16),
                        hn::And(rounded, hn::Set(words, 0xffff'0000)));
}

template <class Format>
HWY_INLINE void store_pair(std::byte* data, Vector<Format> first, Vector<Format> second) {
  const Reals<Format> reals;
  if constexpr (std::is_same_v<Format, Bf16>) {
    const auto both = hn::Or(hn::ShiftRight<16>(round_to_bf16(first)), round_to_bf16(second));
    hn::StoreU(both, hn::RebindToUnsigned<decltype(reals)>(), lanes_at<std::uint32_t>(data));
  } else if constexpr (std::is_same_v<Format, Fp16>) {
    const hn::Rebind<hwy::float16_t, decltype(reals)> halves;
    const hn::Rebind<std::uint16_t, decltype(reals)> bits;
    auto* to = lanes_at<std::uint16_t>(data);
    hn::StoreU(hn::BitCast(bits, hn::DemoteTo(halves, first)), bits, to);
    hn::StoreU(hn::BitCast(bits, hn::DemoteTo(halves, second)), bits, to + hn::Lanes(reals));
  } else {
    auto* to = lanes_at<typename Format::Real>(data);
    hn::StoreU(first, reals, to);
    hn::StoreU(second, reals, to + hn::Lanes(reals));
  }
}

template <class Format>
HWY_INLINE auto finite_lanes(Vector<Format> values) {
  return hn::Le(hn::Abs(values), hn::Set(Reals<Format>(), largest<Format>));
}

template <class Format>
HWY_INLINE typename Format::Bits element_at(const std::byte* data) {
  typename Format::Bits bits;
  std::memcpy(&bits, data, sizeof bits);
  return bits;
}

template <class Format>
HWY_INLINE Vector<Fp64> add_widened(Vector<Fp64> total, Vector<Format> values) {
  if constexpr (std::is_same_v<Format, Fp64>) {
    return hn::Add(total, values);
  } else {
    const Reals<Fp64> doubles;
    const hn::Rebind<float, decltype(doubles)> floats;
    HWY_ALIGN float lanes[hn::MaxLanes(Reals<Format>())];
    hn::Store(values, Reals<Format>(), lanes);
    for (std::size_t at = 0; at < hn::Lanes(Reals<Format>()); at += hn::Lanes(doubles)) {
      total = hn::Add(total, hn::PromoteTo(doubles, hn::Load(floats, lanes + at)));
    }
    return total;
  }
}

// Adds the squares of one pair, and gathers every bit that was set in `seen`.
template <class Format, bool sift>
HWY_INLINE void add_pair(std::byte* data, Vector<Format>& first_sum, Vector<Format>& second_sum,
                         Vector<Format>& seen, std::size_t& non_finite) {
  const Reals<Format> reals;
  auto first = hn::Zero(reals);
  auto second = hn::Zero(reals);
  load_pair<Format>(data, first, second);
  if constexpr (sift) {
    non_finite += 2 * hn::Lanes(reals) - hn::CountTrue(reals, finite_lanes<Format>(first)) -
                  hn::CountTrue(reals, finite_lanes<Format>(second));
    first = hn::IfThenElseZero(finite_lanes<Format>(first), first);
    second = hn::IfThenElseZero(finite_lanes<Format>(second), second);
  }
  first_sum = hn::MulAdd(first, first, first_sum);
  second_sum = hn::MulAdd(second, second, second_sum);
  seen = hn::Or(seen, hn::Or(first, second));
}

// Sums a piece with vectors, and says whether the sum can be trusted. With `sift`, non-finite
// elements are counted and left out; without, they spoil the sum.
template <class Format, bool sift>
HWY_INLINE bool try_sum(const Piece& piece, SquareSum& result) {
  // No lane is rounded more than 20 times before it moves to a double, so the error of the norm
  // stays under 20 * 2^-25, or 6e-7.
  constexpr std::size_t steps_per_run = 16;
  // A core with AVX-512 reads so fast that it must ask further ahead.
  constexpr std::size_t prefetch_distance = HWY_TARGET <= HWY_AVX3 ? 1536 : 512;
  const Reals<Format> reals;
  const Reals<Fp64> doubles;
  const std::size_t pair = pair_bytes<Format>();
  auto total = hn::Zero(doubles);
  auto seen = hn::Zero(reals);
  std::size_t non_finite = 0;

  // The four quarters are read side by side. The CPU's prefetcher follows each, so one core keeps
  // more loads in flight than it does in one pass from end to end.
  const std::size_t quarter = piece.bytes / (4 * pair) * pair;
  for (std::size_t offset = 0; offset < quarter;) {
    auto a = hn::Zero(reals), b = a, c = a, d = a, e = a, f = a, g = a, h = a;
    const std::size_t end_of_run = std::min(quarter, offset + steps_per_run * pair);
    for (; offset < end_of_run; offset += pair) {
      std::byte* at = piece.data + offset;
      for (std::size_t line = prefetch_distance; line < prefetch_distance + pair; line += 64) {
        for (std::size_t k = 0; k < 4; ++k) hwy::Prefetch(at + k * quarter + line);
      }
      add_pair<Format, sift>(at, a, b, seen, non_finite);
      add_pair<Format, sift>(at + quarter, c, d, seen, non_finite);
      add_pair<Format, sift>(at + 2 * quarter, e, f, seen, non_finite);
      add_pair<Format, sift>(at + 3 * quarter, g, h, seen, non_finite);
    }
    total = add_widened<Format>(total, hn::Add(hn::Add(hn::Add(a, b), hn::Add(c, d)),
                                               hn::Add(hn::Add(e, f), hn::Add(g, h))));
  }

  if (std::size_t offset = 4 * quarter; offset < piece.bytes) {
    auto a = hn::Zero(reals), b = a;
    for (; offset + pair <= piece.bytes; offset += pair) {
      add_pair<Format, sift>(piece.data + offset, a, b, seen, non_finite);
    }
    HWY_ALIGN std::byte padded[2 * hn::MaxLanes(reals) * sizeof(typename Format::Bits)] = {};
    std::memcpy(padded, piece.data + offset, piece.bytes - offset);
    add_pair<Format, sift>(padded, a, b, seen, non_finite);
    total = add_widened<Format>(total, hn::Add(a, b));
  }

  const double sum = hn::GetLane(hn::SumOfLanes(doubles, total));
  result = {.medium = sum, .non_finite = static_cast<std::int64_t>(non_finite)};
  if (!sift && !converts_exactly<Format> && sum >= 0x1p32) return false;
  return is_trustworthy<typename Format::Real>(sum) ||
         hn::AllTrue(reals, hn::Eq(seen, hn::Zero(reals)));
}

template <class Format>
SquareSum sum_as(const Piece& piece) {
  SquareSum sum{};
  if (try_sum<Format, false>(piece, sum) || try_sum<Format, true>(piece, sum)) return sum;
  sum = {};
  for (std::size_t at = 0; at < piece.bytes; at += sizeof(typename Format::Bits)) {
    sum.add<Format>(element_at<Format>(piece.data + at));
  }
  return sum;
}

template <class Format>
void zero_as(const Piece& piece) {
  using Bits = typename Format::Bits;
  const hn::ScalableTag<Bits> words;
  const auto exponent = hn::Set(words, Format::exponent);
  const std::size_t step = hn::Lanes(words) * sizeof(Bits);
  std::size_t at = 0;
  for (; at + step <= piece.bytes; at += step) {
    auto* place = lanes_at<Bits>(piece.data + at);
    const auto bits = hn::LoadU(words, place);
    const auto bad = hn::Eq(hn::And(bits, exponent), exponent);
    if (!hn::AllFalse(words, bad)) hn::StoreU(hn::IfThenZeroElse(bad, bits), words, place);
  }
  for (; at < piece.bytes; at += sizeof(Bits)) {
    std::byte* place = piece.data + at;
    if (!is_finite<Format>(element_at<Format>(place))) std::memset(place, 0, sizeof(Bits));
  }
}

template <class Format, class Factor>
void scale_elements(const Piece& piece, std::size_t from, Factor factor) {
  for (std::size_t at = from; at < piece.bytes; at += sizeof(typename Format::Bits)) {
    const auto bits = scaled<Format>(element_at<Format>(piece.data + at), factor);
    std::memcpy(piece.data + at, &bits, sizeof bits);
  }
}

template <class Format>
void scale_as(const Piece& piece, double factor) {
  if (!fits_float(factor)) return scale_elements<Format>(piece, 0, factor);
  const auto narrow_factor = static_cast<typename Format::Real>(factor);
  std::size_t at = 0;
  if constexpr (converts_exactly<Format>) {
    const auto factors = hn::Set(Reals<Format>(), narrow_factor);
    for (const std::size_t pair = pair_bytes<Format>(); at + pair <= piece.bytes; at += pair) {
      auto first = factors, second = factors;
      load_pair<Format>(piece.data + at, first, second);
      store_pair<Format>(piece.data + at, hn::Mul(first, factors), hn::Mul(second, factors));
    }
  }
  scale_elements<Format>(piece, at, narrow_factor);
}

SquareSum sum_piece(const Piece& piece) {
  return with_format(piece.type, [&](auto format) { return sum_as<decltype(format)>(piece); });
}

void zero_piece(const Piece& piece) {
  with_format(piece.type, [&](auto format) { zero_as<decltype(format)>(piece); });
}

void scale_piece(const Piece& piece, double factor) {
  with_format(piece.type, [&](auto format) { scale_as<decltype(format)>(piece, factor); });
}

}  // namespace spikeguard::scanning::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace spikeguard::scanning {
namespace {

HWY_EXPORT(sum_piece);
HWY_EXPORT(zero_piece);
HWY_EXPORT(scale_piece);

const pid_t process_at_load = getpid();

}  // namespace

std::vector<std::int64_t> cpu_targets() { return hwy::SupportedAndGeneratedTargets(); }

void CpuScan::cut(Selection tensors) {
  pieces_.clear();
  task_starts_.clear();
  std::size_t task_bytes = piece_bytes;
  for (const std::size_t index : tensors.indices) {
    const TensorView& view = tensors.views[index];
    const std::size_t bytes = view.size * element_bytes(view.type);
    for (std::size_t offset = 0; offset < bytes; offset += piece_bytes) {
      if (task_bytes >= piece_bytes) {
        task_starts_.push_back(pieces_.size());
        task_bytes = 0;
      }
      pieces_.push_back({static_cast<std::byte*>(view.data) + offset,
                         std::min(piece_bytes, bytes - offset), view.type, index});
      task_bytes += pieces_.back().bytes;
    }
  }
  task_starts_.push_back(pieces_.size());
}

template <class Kernel>
void CpuScan::for_each_piece(Selection tensors, Kernel kernel) {
  // One thread reads this much in about the time that it takes to wake another.
  constexpr std::size_t tasks_worth_sharing = 4;
  cut(tensors);
  const std::size_t tasks = task_starts_.size() - 1;
  if (tasks == 0) return;

  // Not `omp for`: the OpenMP runtime of an older PyTorch lacks the calls that GCC makes of it.
  std::atomic<std::size_t> next_task = 0;
  const auto work = [&] {
    const DefaultFloatMode mode;
    for (std::size_t task = next_task++; task < tasks; task = next_task++) {
      for (std::size_t i = task_starts_[task]; i < task_starts_[task + 1]; ++i) kernel(pieces_[i]);
    }
  };
  // All threads or one. GCC's runtime ends the threads that a smaller team leaves out, and in a
  // child of fork it waits for ever for those of the parent.
  if (threads_ == 1 || tasks < tasks_worth_sharing || getpid() != process_at_load) return work();
#pragma omp parallel num_threads(threads_)
  work();
}

void CpuScan::scan(Selection tensors, std::span<SquareSum> sums) {
  for_each_piece(tensors, [](Piece& piece) { piece.sum = HWY_DYNAMIC_DISPATCH(sum_piece)(piece); });
  for (const Piece& piece : pieces_) sums[piece.tensor] += piece.sum;
}

bool CpuScan::copy(Selection tensors, std::span<const TensorView> to) {
  for_each_piece(tensors, [&](Piece& piece) {
    const auto offset = piece.data - static_cast<std::byte*>(tensors.views[piece.tensor].data);
    std::memcpy(static_cast<std::byte*>(to[piece.tensor].data) + offset, piece.data, piece.bytes);
    piece.sum = HWY_DYNAMIC_DISPATCH(sum_piece)(piece);
  });
  return std::ranges::all_of(pieces_, [](const Piece& piece) { return piece.sum.non_finite == 0; });
}

void CpuScan::zero_non_finite(Selection tensors) {
  for_each_piece(tensors, [](Piece& piece) { HWY_DYNAMIC_DISPATCH(zero_piece)(piece); });
}

void CpuScan::scale(Selection tensors, double factor) {
  for_each_piece(tensors, [=](Piece& piece) { HWY_DYNAMIC_DISPATCH(scale_piece)(piece, factor); });
}

}  // namespace spikeguard::scanning
#endif
