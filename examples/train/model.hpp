#pragma once

#include <cmath>
#include <cstdint>
#include <limits>

#include <torch/nn/module.h>
#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/dropout.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>

#include "spikeguard/anomaly.hpp"

namespace example {

inline constexpr std::int64_t byte_values = 256;

struct ModelSize {
  std::int64_t width = 64;
  std::int64_t layers = 2;
  std::int64_t heads = 4;
  std::int64_t context = 32;
  double dropout = 0.1;
};

struct AttentionImpl : torch::nn::Module {
  explicit AttentionImpl(const ModelSize& size)
      : heads(size.heads),
        qkv(register_module("qkv", torch::nn::Linear(size.width, 3 * size.width))),
        out(register_module("out", torch::nn::Linear(size.width, size.width))) {}

  torch::Tensor forward(const torch::Tensor& x) {
    const spikeguard::NamedScope scope(*this);
    const auto length = x.size(1);
    const auto parts = qkv(x).view({x.size(0), length, 3, heads, -1}).permute({2, 0, 3, 1, 4});
    const auto query = parts[0] / std::sqrt(static_cast<double>(parts.size(-1)));
    const auto future = torch::ones({length, length}, x.options().dtype(torch::kBool)).triu(1);
    const auto scores = query.matmul(parts[1].transpose(-2, -1))
                            .masked_fill(future, -std::numeric_limits<double>::infinity());
    return out(scores.softmax(-1).matmul(parts[2]).transpose(1, 2).flatten(2));
  }

  std::int64_t heads;
  torch::nn::Linear qkv;
  torch::nn::Linear out;
};
TORCH_MODULE(Attention);

struct MlpImpl : torch::nn::Module {
  explicit MlpImpl(const ModelSize& size)
      : up(register_module("up", torch::nn::Linear(size.width, 4 * size.width))),
        down(register_module("down", torch::nn::Linear(4 * size.width, size.width))) {}

  torch::Tensor forward(const torch::Tensor& x) {
    const spikeguard::NamedScope scope(*this);
    return down(torch::gelu(up(x)));
  }

  torch::nn::Linear up;
  torch::nn::Linear down;
};
TORCH_MODULE(Mlp);

inline torch::nn::LayerNorm layer_norm(const ModelSize& size) {
  return torch::nn::LayerNorm(torch::nn::LayerNormOptions({size.width}));
}

struct BlockImpl : torch::nn::Module {
  explicit BlockImpl(const ModelSize& size)
      : attn_norm(register_module("attn_norm", layer_norm(size))),
        attn(register_module("attn", Attention(size))),
        mlp_norm(register_module("mlp_norm", layer_norm(size))),
        mlp(register_module("mlp", Mlp(size))),
        dropout(register_module("dropout", torch::nn::Dropout(size.dropout))) {}

  torch::Tensor forward(torch::Tensor x) {
    const spikeguard::NamedScope scope(*this);
    x = x + dropout(attn(attn_norm(x)));
    return x + dropout(mlp(mlp_norm(x)));
  }

  torch::nn::LayerNorm attn_norm;
  Attention attn;
  torch::nn::LayerNorm mlp_norm;
  Mlp mlp;
  torch::nn::Dropout dropout;
};
TORCH_MODULE(Block);

/// A small transformer that predicts the next byte of a text.
struct ByteTransformerImpl : torch::nn::Module {
  explicit ByteTransformerImpl(const ModelSize& size = {})
      : bytes(register_module("bytes", torch::nn::Embedding(byte_values, size.width))),
        places(register_module("places", torch::nn::Embedding(size.context, size.width))),
        blocks(register_module("blocks", torch::nn::ModuleList())),
        norm(register_module("norm", layer_norm(size))),
        head(register_module("head", torch::nn::Linear(size.width, byte_values))) {
    for (std::int64_t layer = 0; layer < size.layers; ++layer) blocks->push_back(Block(size));
  }

  /// From bytes [samples, length] to logits [samples, length, 256].
  torch::Tensor forward(const torch::Tensor& text) {
    auto x = bytes(text);
    x = x + places(torch::arange(text.size(1), text.options()));
    for (const auto& block : *blocks) x = block->as<Block>()->forward(x);
    return head(norm(x));
  }

  torch::nn::Embedding bytes;
  torch::nn::Embedding places;
  torch::nn::ModuleList blocks;
  torch::nn::LayerNorm norm;
  torch::nn::Linear head;
};
TORCH_MODULE(ByteTransformer);

/// The mean cross-entropy per byte.
inline torch::Tensor next_byte_loss(const torch::Tensor& logits, const torch::Tensor& targets) {
  const spikeguard::NamedScope scope("loss");
  return torch::cross_entropy_loss(logits.flatten(0, 1).to(torch::kFloat), targets.flatten());
}

}  // namespace example
