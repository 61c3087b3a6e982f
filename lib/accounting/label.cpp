#include "accounting/label.hpp"

#include <utility>

#include <quarry/diagnostics.hpp>

namespace quarry {
namespace detail {
namespace {

/// Removes the ended labels from `node` outwards, and returns whether there were any.
bool remove_ended(LabelNode*& node) noexcept {
  if (node == nullptr) return false;
  const bool has_changed = remove_ended(node->outer);
  if (has_changed) node->text = nullptr;
  if (!node->has_ended) return has_changed;
  delete std::exchange(node, node->outer);
  return true;
}

LabelText text_of(LabelNode* node) {
  if (node == nullptr) return nullptr;
  if (node->text == nullptr) {
    const LabelText outer = text_of(node->outer);
    node->text = std::make_shared<const std::string>((outer ? *outer + '/' : "") + node->name);
  }
  return node->text;
}

}  // namespace

LabelText current_label() {
  remove_ended(innermost_label);
  return text_of(innermost_label);
}

}  // namespace detail

Label::Label(std::string_view name)
    : node_(new detail::LabelNode{std::string(name), detail::innermost_label}) {
  detail::innermost_label = node_;
}

Label::~Label() {
  node_->has_ended = true;
  detail::remove_ended(detail::innermost_label);
}

}  // namespace quarry
