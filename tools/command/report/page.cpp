#include "command/report/page.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>
#include <tuple>

#include "command/report/page_text.hpp"

namespace quarry::tools {
namespace {

constexpr std::size_t listed_streams = 8;  // page.css has a colour for each.
constexpr std::size_t listed_labels = 20;
constexpr std::size_t listed_leaks = 10;

nlohmann::json describe(const Usage& usage) {
  return {{"allocations", usage.allocations}, {"firstEvent", usage.first_event},
          {"most", usage.most_bytes},         {"atPeak", usage.bytes_at_peak},
          {"atEnd", usage.live_bytes},        {"freedElsewhere", usage.freed_elsewhere}};
}

nlohmann::json describe(const Measurement& measurement) {
  auto pieces = nlohmann::json::array();
  for (const AddressMap::Piece& piece : measurement.map.pieces) {
    pieces.push_back({piece.offset, piece.length, piece.address, piece.live_bytes, piece.blocks,
                      piece.stream, piece.gap_omitted});
  }
  nlohmann::json figures{{"spec", measurement.allocator},
                         {"reserved", measurement.reserved.highs()},
                         {"peakReserved", measurement.peak_reserved_bytes},
                         {"playedEvents", measurement.played_events},
                         {"mapLength", measurement.map.length},
                         {"pieces", pieces}};
  if (measurement.warm_ns_per_event) {
    figures["warmNs"] = *measurement.warm_ns_per_event;
    figures["verified"] = measurement.verified;
  } else {
    figures["failure"] = measurement.failure;
  }
  return figures;
}

/// The streams with the most memory, those with the most at the log's peak first.
nlohmann::json busiest_streams(const Trace& trace, const Profile& profile) {
  std::vector<std::size_t> numbers(trace.streams);
  std::iota(numbers.begin(), numbers.end(), 0);
  std::erase_if(numbers, [&](std::size_t n) { return profile.by_stream[n].allocations == 0; });
  std::ranges::sort(numbers, std::greater{}, [&](std::size_t n) {
    const Usage& usage = profile.by_stream[n];
    return std::tuple(usage.bytes_at_peak, usage.most_bytes, trace.streams - n);
  });
  auto listed = nlohmann::json::array();
  for (std::size_t i = 0; i < std::min(numbers.size(), listed_streams); ++i) {
    listed.push_back(describe(profile.by_stream[numbers[i]]));
    listed.back()["number"] = numbers[i];
    listed.back()["name"] = trace.stream_names.at(numbers[i]);
  }
  return {{"count", numbers.size()}, {"listed", listed}};
}

/// The labels that hold the most, those that never free the most, and the totals of all the others.
nlohmann::json largest_labels(const Trace& trace, const Profile& profile) {
  std::vector<std::uint32_t> leaks(std::min(listed_leaks, profile.label_order.size()));
  const auto never_freed = [&](std::uint32_t label) { return profile.by_label[label].live_bytes; };
  const auto rank = [&](std::uint32_t label) { return std::pair(never_freed(label), ~label); };
  std::ranges::partial_sort_copy(profile.label_order, leaks, std::greater{}, rank, rank);
  std::erase_if(leaks, [&](std::uint32_t label) { return never_freed(label) == 0; });

  auto listed = nlohmann::json::array();
  Usage others;
  for (const std::uint32_t label : profile.label_order) {
    const Usage& usage = profile.by_label[label];
    if (listed.size() < listed_labels || std::ranges::count(leaks, label) != 0) {
      listed.push_back(describe(usage));
      listed.back()["name"] = trace.labels[label];
    } else {
      others.allocations += usage.allocations;
      others.bytes_at_peak += usage.bytes_at_peak;
      others.live_bytes += usage.live_bytes;
    }
  }
  return {{"count", profile.label_order.size()},
          {"listed", listed},
          {"others", describe(others)},
          {"points", profile.label_bytes}};
}

/// Inside a script element only "<" can start markup, and JSON has it only within strings.
std::string as_script_text(const nlohmann::json& figures) {
  std::string text;
  // A file's name need not be UTF-8.
  for (const char c : figures.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace)) {
    text += c == '<' ? "\\u003c" : std::string_view(&c, 1);
  }
  return text;
}

}  // namespace

std::string render_page(const std::string& log_name, const Trace& trace, const Profile& profile,
                        Device device, const std::vector<Measurement>& measurements,
                        const Advice& advice) {
  nlohmann::json figures{
      {"log", log_name},
      {"device", device.is_host() ? "the host device" : device.properties().name},
      {"onHost", device.is_host()},
      {"warnings", trace.warnings},
      {"events", trace.logged_events()},
      {"peakEvent", profile.peak_event},
      {"peakLive", trace.peak_live_bytes},
      {"step", profile.live.step()},
      {"liveLows", profile.live.lows()},
      {"liveHighs", profile.live.highs()},
      {"streams", busiest_streams(trace, profile)},
      {"labels", largest_labels(trace, profile)},
      {"advice", {{"spec", advice.allocator}, {"reason", advice.reason}}}};
  for (const Usage& usage : profile.by_size) figures["sizes"].push_back(describe(usage));
  for (const auto& [bytes, usage] : profile.largest) {
    figures["largest"].push_back(describe(usage));
    figures["largest"].back()["bytes"] = bytes;
  }
  for (const Measurement& measurement : measurements)
    figures["allocators"].push_back(describe(measurement));
  return page_before_figures + as_script_text(figures) + page_after_figures;
}

}  // namespace quarry::tools
