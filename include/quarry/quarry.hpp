#pragma once

#include <quarry/allocator.hpp>
#include <quarry/buffer.hpp>
#include <quarry/context.hpp>
#include <quarry/device.hpp>
#include <quarry/diagnostics.hpp>
#include <quarry/element.hpp>
#include <quarry/error.hpp>
#include <quarry/event.hpp>
#include <quarry/spec.hpp>
#include <quarry/strategy.hpp>
#include <quarry/stream.hpp>
