#include "torch/overlap.h"

#include <algorithm>
#include <numeric>

namespace fp8::torch {
namespace {

// Stands for stride * i, where i may be anything from 0 to `last`.
struct Term {
  int64_t stride, last;
};
using Terms = std::vector<Term>;

// Searches for indices that make a sum of terms equal to a target. Views of one buffer have strides
// that nest, which leaves one or two choices for each index.
class SumSearch {
 public:
  explicit SumSearch(Terms terms) {
    std::ranges::sort(terms, {}, &Term::stride);
    for (const Term& term : terms) {
      if (!term.stride || !term.last) continue;
      if (term.stride != levels_.back().stride) {
        const Level& below = levels_.back();
        levels_.push_back({term.stride, 0, below.reach, std::gcd(below.divisor, term.stride)});
      }
      levels_.back().last += term.last;
      levels_.back().reach += term.stride * term.last;
    }
  }

  bool may_reach(int64_t target) { return search(levels_.size() - 1, target); }

 private:
  struct Level {
    int64_t stride, last;
    int64_t reach, divisor;  // Of the sums of this level and those below it.
  };

  bool search(size_t depth, int64_t target) {
    const Level& level = levels_[depth];
    if (target == 0 || --steps_left_ < 0) return true;
    if (target < 0 || target > level.reach || target % level.divisor) return false;
    const int64_t below = levels_[depth - 1].reach;
    for (int64_t i = std::min(level.last, target / level.stride);
         i >= 0 && target - i * level.stride <= below; --i) {
      if (search(depth - 1, target - i * level.stride)) return true;
    }
    return false;
  }

  std::vector<Level> levels_ = {{}};
  int steps_left_ = 1 << 20;
};

// Calls `body` with the terms that lead from a tensor's first byte to each of the others.
template <class Body>
void for_each_term(const Tensor& tensor, Body body) {
  const int64_t bytes = size_of(tensor.type());
  body(Term{1, bytes - 1});
  for (int i = 1; i <= tensor.dim(); ++i) body(Term{tensor.stride(i) * bytes, tensor.size(i) - 1});
}

// A tensor's first and last byte, or their remainders by a pitch.
struct Interval {
  int64_t first, last;
  size_t index;
};

int64_t address_of(const Tensor& tensor) { return reinterpret_cast<intptr_t>(tensor.data()); }

// How far the tensor reaches from its first byte, leaving out strides that `pitch` divides.
int64_t reach_of(const Tensor& tensor, int64_t pitch = INT64_MAX) {
  int64_t reach = 0;
  for_each_term(tensor, [&](Term term) {
    if (term.stride < pitch || term.stride % pitch) reach += term.stride * term.last;
  });
  return reach;
}

// Counting y's bytes down from its last one leaves only positive terms.
bool share_a_byte(const Tensor& x, const Tensor& y) {
  Terms terms;
  for (const Tensor* tensor : {&x, &y})
    for_each_term(*tensor, [&](Term term) { terms.push_back(term); });
  return SumSearch(std::move(terms)).may_reach(address_of(y) + reach_of(y) - address_of(x));
}

// The column slices of a buffer all span each other, but differ in their remainders by its pitch.
// For slices that interleave, that is the pitch of their elements and not of their rows.
int64_t pitch_of(std::span<const Interval> spans, std::span<const Access> accesses) {
  int64_t of_rows = 0, of_elements = 0;
  for (const Interval& span : spans) {
    const Tensor& tensor = *accesses[span.index].tensor;
    int64_t largest = 0;
    for_each_term(tensor, [&](Term term) {
      if (term.stride <= size_of(tensor.type())) return;
      largest = std::max(largest, term.stride);
      if (term.last) of_elements = std::gcd(of_elements, term.stride);
    });
    of_rows = std::gcd(of_rows, largest);
  }
  const auto crowding = [&](int64_t pitch) {
    double bytes = 0;
    for (const Interval& span : spans) bytes += reach_of(*accesses[span.index].tensor, pitch) + 1;
    return bytes / pitch;
  };
  return of_elements && crowding(of_elements) < crowding(of_rows) ? of_elements : of_rows;
}

std::vector<Interval> fold(std::span<const Interval> spans, std::span<const Access> accesses) {
  const int64_t pitch = pitch_of(spans, accesses);
  std::vector<Interval> folded;
  for (const Interval& span : spans) {
    const int64_t reach = pitch ? reach_of(*accesses[span.index].tensor, pitch) : 0;
    if (reach >= pitch) return {spans.begin(), spans.end()};
    const int64_t first = (span.first - spans[0].first) % pitch, last = first + reach;
    folded.push_back({first, last, span.index});
    if (last >= pitch) folded.push_back({0, last - pitch, span.index});
  }
  std::ranges::sort(folded, {}, &Interval::first);
  return folded;
}

// Compares each of the sorted intervals with the earlier ones that reach it, unless both only read.
std::optional<std::pair<size_t, size_t>> sweep(std::span<const Interval> intervals,
                                               std::span<const Access> accesses) {
  std::vector<Interval> reads, writes;
  for (const Interval& next : intervals) {
    const Access& access = accesses[next.index];
    for (std::vector<Interval>* earlier : {&writes, &reads}) {
      if (earlier == &reads && !access.writes) continue;
      std::erase_if(*earlier, [&](const Interval& other) { return other.last < next.first; });
      for (const Interval& other : *earlier) {
        if (!share_a_byte(*accesses[other.index].tensor, *access.tensor)) continue;
        return access.writes ? std::pair(next.index, other.index)
                             : std::pair(other.index, next.index);
      }
    }
    (access.writes ? writes : reads).push_back(next);
  }
  return std::nullopt;
}

}  // namespace

bool overlaps_itself(const Tensor& tensor) {
  if (!tensor.numel()) return false;
  for (int i = 1; i <= tensor.dim(); ++i) {
    if (tensor.size(i) == 1) continue;
    // Can the dimensions that are no coarser undo one or more steps along this one?
    int64_t reach = 0;
    const auto is_finer = [&](int j) { return j != i && tensor.stride(j) <= tensor.stride(i); };
    for (int j = 1; j <= tensor.dim(); ++j)
      reach += is_finer(j) ? tensor.stride(j) * (tensor.size(j) - 1) : 0;
    if (reach < tensor.stride(i)) continue;
    Terms terms = {{tensor.stride(i), tensor.size(i) - 2}};
    for (int j = 1; j <= tensor.dim(); ++j) {
      if (is_finer(j)) terms.push_back({tensor.stride(j), 2 * (tensor.size(j) - 1)});
    }
    if (SumSearch(std::move(terms)).may_reach(reach - tensor.stride(i))) return true;
  }
  return false;
}

std::optional<std::pair<size_t, size_t>> find_overlap(std::span<const Access> accesses) {
  std::vector<Interval> spans;
  spans.reserve(accesses.size());
  for (size_t i = 0; i < accesses.size(); ++i) {
    if (!accesses[i].tensor) continue;
    const Tensor& tensor = *accesses[i].tensor;
    // The operators refuse a type that has no size here.
    if (!tensor.numel() || !size_of(tensor.type())) continue;
    const int64_t first = address_of(tensor);
    spans.push_back({first, first + reach_of(tensor), i});
  }
  std::ranges::sort(spans, {}, &Interval::first);
  for (std::span<const Interval> left = spans; !left.empty();) {
    size_t count = 1;
    for (int64_t last = left[0].last; count < left.size() && left[count].first <= last; ++count)
      last = std::max(last, left[count].last);
    if (count > 1) {
      if (const auto found = sweep(fold(left.first(count), accesses), accesses)) return found;
    }
    left = left.subspan(count);
  }
  return std::nullopt;
}

}  // namespace fp8::torch
