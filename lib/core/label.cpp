#include "core/label.hpp"

#include <quarry/diagnostics.hpp>

namespace quarry {

Label::Label(std::string_view name) : outer_(detail::current_label) {
  std::string path = outer_ != nullptr ? **outer_ + '/' : "";
  path_ = std::make_shared<const std::string>(path.append(name));
  detail::current_label = &path_;
}

Label::~Label() { detail::current_label = outer_; }

}  // namespace quarry
