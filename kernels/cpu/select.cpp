// A pass of Radius's selection. Bytes per element: 12 in fp32, and 6 with 8-bit state.
#include "kernels/cpu/common/state.h"
#include "kernels/cpu/common/tasks.h"
#include "kernels/math/mask.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {
namespace {

// One copy for all passes, which must round each score alike.
__attribute__((noinline)) void write_scores(const SelectJob job, Range chunk,
                                            std::uint32_t* scores) {
  visit(job.weights, [&](const auto* weights) SLIMSTEP_LAMBDA {
    for_each_run(chunk.begin, chunk.end, [&](Run run) SLIMSTEP_LAMBDA {
      read_run(job.moments, run, [&](auto read) SLIMSTEP_LAMBDA {
        for_each_vector(run.begin, run.end, [&](std::int64_t i, auto lanes) SLIMSTEP_LAMBDA {
          const Bits score = score_of(job, read(i - run.begin, lanes), stream(weights + i, lanes));
          store_raw(scores + (i - chunk.begin), score, lanes);
        });
      });
    });
  });
}

void add_to_histogram(const SelectJob job, std::span<const std::uint32_t> scores) {
  int bins[kScoreBins] = {};
  for (const std::uint32_t score : scores) {
    const std::uint32_t bin = bin_of(job, score);
    if (bin < kScoreBins) ++bins[bin];
  }
  for (int bin = 0; bin < kScoreBins; ++bin) {
    if (bins[bin] != 0) __atomic_fetch_add(job.counts + bin, bins[bin], __ATOMIC_RELAXED);
  }
}

void count(const SelectJob job, std::span<const std::uint32_t> scores, std::int64_t chunk) {
  int above = 0;
  int ties = 0;
  for (const std::uint32_t score : scores) {
    above += score > job.floor ? 1 : 0;
    ties += score == job.floor ? 1 : 0;
  }
  job.counts[2 * chunk] = above;
  job.counts[2 * chunk + 1] = ties;
}

void mark(const SelectJob job, std::span<const std::uint32_t> scores, std::int64_t chunk) {
  std::int64_t ties = job.counts[2 * chunk + 1];
  std::uint8_t* bytes = job.bits + chunk * (kChunkLength / 8);
  for (std::size_t first = 0; first < scores.size(); first += 8) {
    unsigned byte = 0;
    for (std::size_t i = first; i < lesser(first + 8, scores.size()); ++i) {
      byte |= (scores[i] > job.floor ? 1U : 0U) << (i - first);
      if (scores[i] == job.floor && ties-- > 0) byte |= 1U << (i - first);
    }
    *bytes++ = static_cast<std::uint8_t>(byte);
  }
}

}  // namespace

void select(std::span<const SelectJob> jobs, const Queue& queue) {
  for_each_task(
      jobs, queue, [](const SelectJob& job) { return ceil_div(job.count, kChunkLength); },
      [](const SelectJob& job, std::int64_t index) {
        const Range chunk(index, kChunkLength, job.count);
        std::uint32_t buffer[kChunkLength];
        write_scores(job, chunk, buffer);
        const std::span<const std::uint32_t> scores(buffer, chunk.size());
        switch (job.pass) {
          case SelectJob::Pass::Histogram:
            return add_to_histogram(job, scores);
          case SelectJob::Pass::Count:
            return count(job, scores, index);
          case SelectJob::Pass::Mark:
            return mark(job, scores, index);
        }
      });
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET
