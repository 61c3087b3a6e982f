// What is precompiled for the tests. No file may rely on it for an include.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <numeric>
#include <random>

#include "../../lib/pch/standard.hpp"
