// Pre-trains a small transformer on the bytes of a text file. Run it again with more steps to
// resume.
#include <slimstep/slimstep.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/transformerlayer.h>
#include <torch/optim/schedulers/step_lr.h>
#include <torch/serialize.h>

#include <filesystem>
#include <fstream>
#include <iostream>

namespace {

constexpr std::int64_t kWidth = 128, kLength = 64, kBatch = 16;

struct Transformer : torch::nn::Module {
  torch::nn::Embedding tokens = register_module("tokens", torch::nn::Embedding(256, kWidth));
  torch::nn::Embedding places = register_module("places", torch::nn::Embedding(kLength, kWidth));
  torch::nn::TransformerEncoderLayer block = register_module(
      "block", torch::nn::TransformerEncoderLayer(
                   torch::nn::TransformerEncoderLayerOptions(kWidth, 4).dim_feedforward(512)));
  torch::nn::Linear head = register_module("head", torch::nn::Linear(kWidth, 256));
  torch::Tensor steps_done = register_buffer("steps_done", torch::zeros({1}, torch::kLong));

  /// `windows` is (kLength + 1) × batch.
  torch::Tensor loss(const torch::Tensor& windows) {
    const torch::Tensor x = tokens(windows.slice(0, 0, -1)) + places->weight.unsqueeze(1);
    const torch::Tensor future = torch::full({kLength, kLength}, -INFINITY).triu(1);
    return torch::cross_entropy_loss(head(block(x, future)).flatten(0, 1),
                                     windows.slice(0, 1).flatten());
  }
};

void train(const std::string& text_file, const std::string& checkpoint, std::int64_t steps) {
  std::ifstream file(text_file, std::ios::binary);
  const std::vector<std::uint8_t> bytes(std::istreambuf_iterator<char>(file), {});
  TORCH_CHECK(std::ssize(bytes) > kLength, text_file, " is missing or too short");
  const torch::Tensor windows = at::tensor(at::ArrayRef(bytes)).unfold(0, kLength + 1, 1);

  at::manual_seed(0);
  Transformer model;
  const auto options = slimstep::ApolloOptions(5e-3).rank(32);
  auto groups = slimstep::param_groups(model, options);
  groups.back().options().set_lr(1e-3);  // Biases and norms, with options of their own.
  slimstep::Apollo optimizer(groups, options);
  torch::optim::StepLR scheduler(optimizer, /*step_size=*/1, /*gamma=*/0.998);

  if (std::filesystem::exists(checkpoint)) {
    torch::serialize::InputArchive archive;
    archive.load_from(checkpoint);
    model.load(archive);
    optimizer.load(archive);
    scheduler.step();  // A scheduler's first call changes nothing, and the saved one is past it.
  }
  for (auto step = model.steps_done.item<std::int64_t>(); step < steps; ++step) {
    at::manual_seed(step);
    const torch::Tensor starts = torch::randint(windows.size(0), {kBatch}, torch::kLong);
    const torch::Tensor loss = model.loss(windows.index_select(0, starts).t().to(torch::kLong));
    optimizer.zero_grad();
    loss.backward();
    optimizer.step();
    scheduler.step();
    model.steps_done += 1;
    if ((step + 1) % 10 == 0) std::cout << "step " << step + 1 << " loss " << loss.item() << '\n';
  }

  torch::serialize::OutputArchive archive;
  model.save(archive);
  optimizer.save(archive);
  archive.save_to(checkpoint + ".partial");
  std::filesystem::rename(checkpoint + ".partial", checkpoint);
}

}  // namespace

int main(int count, char** arguments) try {
  TORCH_CHECK(count == 4, "usage: train_text TEXT CHECKPOINT STEPS");
  train(arguments[1], arguments[2], std::stoll(arguments[3]));
} catch (const std::exception& error) {
  const auto* ours = dynamic_cast<const c10::Error*>(&error);
  std::cerr << (ours != nullptr ? ours->what_without_backtrace() : error.what()) << '\n';
  return 1;
}
