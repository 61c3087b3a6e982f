#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>

/// The message of the `Type` that an expression throws. The test fails if it throws none.
#define QUARRY_MESSAGE(Type, ...) \
  ::quarry::test::message_of<Type>(#__VA_ARGS__, [&] { static_cast<void>(__VA_ARGS__); })

namespace quarry::test {

using ::testing::HasSubstr;

template <class Exception, class Action>
std::string message_of(const char* text, Action action) {
  try {
    action();
  } catch (const Exception& error) {
    return error.what();
  }
  ADD_FAILURE() << text << " threw nothing";
  return {};
}

}  // namespace quarry::test
