// Attention on wgmma. One warpgroup widens keys and values, and each of the others has 64 of the
// block's queries. Each multiplies a step's values and the next step's keys in one turn, while the
// other is in its softmax.
#pragma once

#include "hip/tile/packed.h"
#include "hopper/attention/softmax.h"
#include "hopper/attention/widened.h"
#include "hopper/wgmma.h"

namespace fp8::hopper {

template <class Family, class L>
struct AttentionKernel : L {
  using Arch = Family;
  struct Arguments : AttentionArguments {
    WidenedSteps<L> widened;
  };
  using L::kKeys, L::kRows, L::kSize;
  using Softmax = LaneSoftmax<L>;
  using Acc = float[kSize / 2];
  using Weights = typename Softmax::Weights;
  static constexpr int kThreads = 128 * (L::kWarpgroups + 1), kResident = 1;
  static constexpr int kSharedBytes = sizeof(typename L::Shared);

  static FP8_DEVICE void load_queries(const Attention& job, const QueryTile& tile, int warp,
                                      int lane) {
    using Queries = typename L::Queries;
#pragma unroll
    for (int row = warp * 16 + lane / 8, i = 0; i < 4; ++i, row += 4) {
      const char* from =
          row_address(job.q.values, job.batch_of(tile, row), job.matrix_row(tile, row), 2);
#pragma unroll
      for (int box = 0; box < Queries::kCount; ++box) {
        const int column = box * Queries::kDepth + lane % 8 * 8;
        const bool exists = column < job.size;
        copy128_or_less(L::shared().queries.box[box] + Queries::offset(row, lane % 8),
                        from + (exists ? 2 * column : 0), exists ? sizeof(Vec128) : 0);
      }
    }
  }

  static FP8_DEVICE void issue_scores(typename Softmax::Scores& scores, int warp, int stage) {
    auto& shared = L::shared();
    const Descriptors queries(shared_address(&shared.queries) + warp / 4 * 64 * 128);
    const Descriptors keys(shared_address(&shared.keys[stage]));
    pin(scores);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kSize / 16; ++i) {
      Wgmma<kKeys>::template multiply<L::kTypeQ, L::kTypeQ>(
          scores, queries.after(i / 4 * kRows * 128)[i % 4], keys.after(i / 4 * kKeys * 128)[i % 4],
          i > 0);
    }
    wgmma_commit();
  }

  static FP8_DEVICE void issue_values(Acc& acc, const Weights& weights, int stage) {
    const Descriptors values(shared_address(&L::shared().values[stage]), kKeys * 128);
    pin(acc);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) {
      Wgmma<kSize>::template multiply<Type::bf16, Type::bf16, true>(
          acc, weights[i], values.after(i * 16 * 128)[0], true);
    }
    wgmma_commit();
  }

  // Left alone, the warpgroups multiply at the same time, and then leave the matrix unit idle.
  class PingPong {
   public:
    FP8_DEVICE PingPong(const AttentionWork& work, int warp)
        : own_(warp / 4), is_shared_(work.tile.rows > 64) {
      if (own_ == 1) pass();
    }
    FP8_DEVICE void take() const {
      if (is_shared_) asm volatile("bar.sync %0, 256;" ::"r"(kFirstBarrier + own_) : "memory");
    }
    FP8_DEVICE void pass() const {
      if (is_shared_)
        asm volatile("bar.arrive %0, 256;" ::"r"(kFirstBarrier + 1 - own_) : "memory");
    }
    FP8_DEVICE void end() const {
      if (own_ == 0) pass();
    }

   private:
    static constexpr int kFirstBarrier = 3;
    int own_;
    bool is_shared_;
  };

  static FP8_DEVICE void main_loop(const Arguments& arguments, const AttentionWork& work, int warp,
                                   int lane, Softmax& softmax, Acc& acc) {
    const Attention& job = arguments.job;
    auto& shared = L::shared();
    typename Softmax::Scores scores = {};
    Weights weights;
    Ring<L::kStages> keys, values;
    Ring<L::kStages + 1> factors;
    const PingPong turns(work, warp);
    const auto wait_for_keys = [&] { shared.of_keys.full[keys.stage].wait(keys.parity); };
    const auto wait_for_values = [&] { shared.of_values.full[values.stage].wait(values.parity); };
    // In the producer, this fence would wait for the loads of the next step.
    const auto take_turn = [&] {
      if (!arguments.widened.data) fence_async_proxy();
      turns.take();
    };
    const auto weigh = [&](int key) {
      pin(scores);
      // This also frees the last step's factors, which every lane read.
      shared.of_keys.empty[keys.stage].arrive();
      softmax.update(job, scores, shared.factors[factors.stage], key, weights,
                     [&](const float (&decay)[2]) {
#pragma unroll
                       for (int i = 0; i < kSize / 2; ++i) acc[i] *= decay[i / 2 % 2];
                     });
      keys.advance(), factors.advance();
      for (Vec128& fragment : weights) {
        for (uint32_t& word : fragment.word) word = opaque(word);
      }
    };
    const auto finish_values = [&] {
      wgmma_wait<0>();
      pin(acc);
      if (lane == 0) shared.of_values.empty[values.stage].arrive();
      values.advance();
    };

    wait_for_keys();
    take_turn();
    issue_scores(scores, warp, keys.stage);
    turns.pass();
    wgmma_wait<0>();
#pragma unroll 1
    for (int key = work.first_key;;) {
      weigh(key);
      if ((key += kKeys) >= work.range.end) break;
      wait_for_keys(), wait_for_values();
      take_turn();
      issue_scores(scores, warp, keys.stage);
      issue_values(acc, weights, values.stage);
      turns.pass();
      finish_values();
    }
    wait_for_values();
    take_turn();
    issue_values(acc, weights, values.stage);
    turns.end();
    wgmma_wait<0>();
    pin(acc);
  }

  static FP8_DEVICE void finish(const Arguments& arguments, const AttentionWork& work,
                                int first_row, int lane, const Softmax& softmax, const Acc& acc) {
    const Attention& job = arguments.job;
    unrolled<2>([&](auto h) {
      const RowDestination to(arguments, work, first_row + 8 * h, softmax.total(h));
      if (first_row + 8 * h >= work.tile.rows) return;
      if (lane % 4 == 0) to.store_more(softmax.rows[h].largest * (1 / kLog2E));
      const auto store = [&]<class Pair>(auto round) {
#pragma unroll
        for (int j = 0; j < kSize / 8; ++j) {
          if (8 * j < job.size)
            reinterpret_cast<Pair*>(to.address)[4 * j + lane % 4] =
                round(acc[4 * j + 2 * h] * to.factor, acc[4 * j + 2 * h + 1] * to.factor);
        }
      };
      if (to.type == Type::fp32) {
        store.template operator()<float2>([](float x, float y) { return float2{x, y}; });
      } else {
        store.template operator()<uint32_t>([&](float x, float y) {
          return to.type == Type::bf16 ? pack_bf16(x, y) : pack_fp16(x, y);
        });
      }
    });
  }

  static FP8_DEVICE void consume(const Arguments& arguments, const AttentionWork& work, int warp,
                                 int lane) {
    const Attention& job = arguments.job;
    const int first_row = warp * 16 + lane / 4;
    load_queries(job, work.tile, warp, lane);
    Softmax softmax(job, work, first_row, lane);
    Acc acc = {};
    wait_for_copies(), fence_async_proxy();
    warp < 4 ? named_barrier<1, 128>() : named_barrier<2, 128>();  // One for each warpgroup.
    if (work.range.first < work.range.end) main_loop(arguments, work, warp, lane, softmax, acc);
    finish(arguments, work, first_row, lane, softmax, acc);
  }

  static FP8_DEVICE void run(const Arguments& arguments) {
    const int warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32;
    wait_for_previous_kernel();
    launch_dependents();
    AttentionWork work;
    if (!arguments.template find<kRows, kKeys>(work)) return;
    const int busy_warps = 4 * ceil_div(work.tile.rows, 64);
    if (warp < 2 * L::kStages && is_elected()) {
      auto& stages = warp % 2 ? L::shared().of_values : L::shared().of_keys;
      stages.full[warp / 2].init(arguments.widened.data ? 1 : 128),
          stages.empty[warp / 2].init(busy_warps * (warp % 2 ? 1 : 32));
    }
    if (threadIdx.x < kKeys) L::shared().ones[threadIdx.x] = 1;
    barrier();
    if (warp >= 4 * L::kWarpgroups) {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(L::kProducerRegisters));
      if (work.range.first >= work.range.end) return;
      if (!arguments.widened.data) {
        produce_keys<L>(arguments.job, work, threadIdx.x % 128);
      } else if (warp == 4 * L::kWarpgroups && is_elected()) {
        copy_steps(arguments.job, work, arguments.widened);
      }
    } else {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(L::kConsumerRegisters));
      if (warp < busy_warps) consume(arguments, work, warp, lane);
    }
  }
};

}  // namespace fp8::hopper
