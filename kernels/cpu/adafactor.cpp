// Adafactor after its row and column sums: the factors, one read of X for the update's norm, and
// one more to make the update. Bytes per element of X: 12 in fp32, and 8 more with momentum.
#include "kernels/math/adafactor.h"

#include "kernels/cpu/common/state.h"
#include "kernels/cpu/common/tasks.h"
#include "kernels/cpu/common/weights.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {
namespace {

template <class Element>
void write_factors(const AdafactorJob job, const Element* x, std::int64_t batch) {
  const std::int64_t rows = job.batch_rows;
  const std::int64_t cols = job.shard.cols;
  const float per_row = 1.0F / static_cast<float>(rows);
  const float per_col = 1.0F / static_cast<float>(cols);
  Floats means{};
  for_each_vector(batch * rows, (batch + 1) * rows, [&](std::int64_t i, auto lanes) {
    store(job.row_moments + i,
          next_mean_square(job, load(job.row_moments + i, lanes),
                           load(job.row_factors + i, lanes) * per_col),
          lanes);
    means += load(job.row_moments + i, lanes) * per_row;
  });
  const Floats root_mean = square_root(splat(sum_lanes(means)));
  for_each_vector(batch * rows, (batch + 1) * rows, [&](std::int64_t i, auto lanes) {
    store(job.row_factors + i, root_mean / square_root(load(job.row_moments + i, lanes)), lanes);
  });
  for_each_vector(0, cols, [&](std::int64_t col, auto lanes) {
    const std::int64_t i = batch * cols + col;
    Floats mean_square{};
    if (job.batches() == 1) mean_square = load(job.col_factors + i, lanes) * per_row;
    for (std::int64_t row = 0; job.batches() > 1 && row < rows; ++row) {
      const Floats value = load(x + (batch * rows + row) * cols + col, lanes);
      mean_square += value * value * per_row;
    }
    const Floats moment = next_mean_square(job, load(job.col_moments + i, lanes), mean_square);
    store(job.col_moments + i, moment, lanes);
    store(job.col_factors + i, column_factor(job, moment), lanes);
  });
}

/// Walks X in order, and keeps track of the row so as to find its factors without a division.
class Normalizer {
 public:
  Normalizer(const AdafactorJob& job, std::int64_t first)
      : job_(job), row_(first / job.shard.cols), col_(first % job.shard.cols) {
    enter_row();
  }

  SLIMSTEP_INLINE Floats next(Floats x, int lanes) {
    if (col_ + lanes <= job_.shard.cols) [[likely]] {
      const Floats col_factors = load(col_factors_ + col_, lanes);
      col_ += lanes;
      return normalized(x, splat(job_.row_factors[row_]), col_factors);
    }
    return across_rows(x, lanes);
  }

 private:
  void enter_row() { col_factors_ = job_.col_factors + row_ / job_.batch_rows * job_.shard.cols; }

  Floats across_rows(Floats x, int lanes) {
    Floats row_factors{};
    Floats col_factors{};
    for (int lane = 0; lane < lanes; ++lane) {
      if (col_ == job_.shard.cols) {
        col_ = 0;
        ++row_;
        enter_row();
      }
      row_factors[lane] = job_.row_factors[row_];
      col_factors[lane] = col_factors_[col_++];
    }
    return normalized(x, row_factors, col_factors);
  }

  const AdafactorJob& job_;
  std::int64_t row_, col_;
  const float* col_factors_ = nullptr;
};

template <class Element>
float update_norm(const AdafactorJob job, const Element* x, Range range) {
  Normalizer normalizer(job, range.begin);
  Floats sum{};
  Floats other{};
  for_each_vector(range.begin, range.end, [&](std::int64_t i, auto lanes) SLIMSTEP_LAMBDA {
    add_square(sum, other, normalizer.next(stream(x + i, lanes), lanes));
  });
  return sum_lanes(sum + other);
}

double total(const float* values, std::int64_t count) {
  double sum = 0;
  for (std::int64_t i = 0; values != nullptr && i < count; ++i) sum += values[i];
  return sum;
}

/// Each stage of a run passes through a buffer, so that formats need not be compiled in pairs.
void apply(const AdafactorJob job, std::int64_t task) {
  const StepScalars step = *job.step;
  const Runs runs = Runs::of(job.shard, job.weights.is_int8());
  const Range indices(task, kAdafactorRuns, runs.count());
  Normalizer normalizer(job, runs[indices.begin].begin);
  for_each_run(runs, indices, [&](Run run) {
    alignas(64) float buffer[kRunLength];
    float* update = job.out != nullptr ? job.out + run.begin : buffer;
    auto each_vector = [&](auto body) SLIMSTEP_LAMBDA {
      for_each_vector(0, run.size(), [&](std::int64_t j, auto lanes) SLIMSTEP_LAMBDA {
        body(run.begin + j, update + j, lanes);
      });
    };
    visit(job.input, [&](const auto* x) {
      each_vector([&](std::int64_t i, float* u, int lanes) SLIMSTEP_LAMBDA {
        store(u, step.size * normalizer.next(stream(x + i, lanes), lanes), lanes);
      });
    });
    if (job.momentum.first != nullptr) {
      RunMoments pairs;
      read_run<false>(job.momentum, run, [&](auto read) SLIMSTEP_LAMBDA {
        each_vector([&](std::int64_t i, float* u, int lanes) SLIMSTEP_LAMBDA {
          const Floats next =
              job.beta1 * read(i - run.begin, lanes).first + job.one_minus_beta1 * load(u, lanes);
          store(u, next, lanes);
          pairs.set(i - run.begin, {next, Floats{}});
        });
      });
      write_run<false>(job.momentum, job.shard, run, pairs);
    }
    if (job.out != nullptr) return;
    visit(job.weights, [&](auto weights) {
      weights.rewrite(job.shard, run, [&](std::int64_t i, auto lanes, Floats w) SLIMSTEP_LAMBDA {
        return stepped(w, load(update + (i - run.begin), lanes), {1, step.shrink});
      });
    });
  });
}

}  // namespace

void adafactor(std::span<const AdafactorJob> jobs, const Queue& queue) {
  using enum AdafactorStage;
  auto stage = [&](AdafactorStage which, auto count, auto run) {
    for_each_task(
        jobs, queue,
        [&](const AdafactorJob& job) -> std::int64_t {
          return job.has(which) && *job.skipped == 0 ? count(job) : 0;
        },
        run);
  };
  stage(
      Factors, [](const AdafactorJob& job) { return job.batches(); },
      [](const AdafactorJob& job, std::int64_t batch) {
        visit(job.input, [&](const auto* x) { write_factors(job, x, batch); });
      });
  stage(
      Norm, [](const AdafactorJob& job) { return adafactor_parts(job); },
      [](const AdafactorJob& job, std::int64_t part) {
        visit(job.input, [&](const auto* x) {
          job.partials[part] = update_norm(job, x, Range(part, kAdafactorPart, job.shard.size()));
        });
      });
  stage(
      StepSize, [](const AdafactorJob& /*job*/) { return 1; },
      [](const AdafactorJob& job, std::int64_t /*task*/) {
        write_step_size(job, total(job.partials, adafactor_parts(job)),
                        total(job.weight_norms, job.weight_rows));
      });
  stage(
      Apply,
      [](const AdafactorJob& job) {
        return ceil_div(Runs::of(job.shard, job.weights.is_int8()).count(), kAdafactorRuns);
      },
      apply);
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET
