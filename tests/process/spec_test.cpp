#include <cstdint>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include <quarry/error.hpp>
#include <quarry/spec.hpp>

#include "harness/errors.hpp"
#include "harness/sizes.hpp"

namespace quarry::test {
namespace {

TEST(Size, IsReadAsPeopleWriteIt) {
  const std::vector<std::pair<const char*, std::size_t>> cases{
      {"0", 0},
      {"4096", 4096},
      {"12B", 12},
      {" 512 MiB ", 512_MiB},
      {"8gib", 8_GiB},
      {"2K", 2_KiB},
      {"3m", 3_MiB},
      {"1T", 1024_GiB},
      {"1kB", 1000},
      {"1.5GB", 1'500'000'000},
      {"0.25GiB", 256_MiB},
      {"2TB", 2'000'000'000'000},
      {"9007199254740993", 9'007'199'254'740'993},
      {"18446744073709551615", SIZE_MAX},
  };
  for (const auto& [text, bytes] : cases) EXPECT_EQ(parse_size(text), bytes) << text;
}

TEST(Size, ThatIsMalformedOrTooLargeIsRefusedWithItsText) {
  for (const char* text : {"", "GiB", "-1", "1.2.3", "1,5GB", "12 parsecs", "1GiB more", "nan",
                           "inf", "18446744073709551616", "16777216TiB", "1e400"}) {
    EXPECT_THAT(QUARRY_MESSAGE(InvalidArgument, parse_size(text)), HasSubstr(text)) << text;
  }
}

TEST(Size, IsWrittenForPeopleAndReadsBackClosely) {
  EXPECT_EQ(format_size(1536_MiB), "1.50 GiB");
  EXPECT_EQ(parse_size(format_size(0)), 0U);
  std::mt19937_64 random(1);
  for (int i = 0; i < 1000; ++i) {
    const std::size_t bytes = random() >> (14 + (random() % 50));
    EXPECT_NEAR(parse_size(format_size(bytes)), bytes, bytes / 100.0) << format_size(bytes);
  }
}

TEST(Spec, IgnoresCaseAndSpacesExceptInValues) {
  const Spec spec("  Pool : LIMIT = 8 GiB , Check, trace=C:/My Logs/a=b.csv ");
  EXPECT_EQ(spec.name(), "pool");
  EXPECT_EQ(spec.options(),
            (Spec::Options{{"limit", "8 GiB"}, {"check", "on"}, {"trace", "C:/My Logs/a=b.csv"}}));
  EXPECT_EQ(spec.size("limit"), 8_GiB);
  EXPECT_EQ(spec.flag("check"), true);
}

TEST(Spec, HasNoValueForAnAbsentOption) {
  const Spec spec("pool");
  EXPECT_EQ(spec.text("trace"), std::nullopt);
  EXPECT_EQ(spec.size("limit"), std::nullopt);
  EXPECT_EQ(spec.flag("check"), std::nullopt);
}

TEST(Spec, ReadsEverySpellingOfAFlag) {
  for (const std::string on : {"on", "TRUE", "Yes", "1"}) {
    EXPECT_EQ(Spec("a:b=" + on).flag("b"), true) << on;
  }
  for (const std::string off : {"OFF", "false", "no", "0"}) {
    EXPECT_EQ(Spec("a:b=" + off).flag("b"), false) << off;
  }
}

TEST(Spec, NamesTheOptionWhoseValueIsOfTheWrongKind) {
  const Spec spec("pool:limit=lots,check=maybe");
  EXPECT_THAT(QUARRY_MESSAGE(InvalidArgument, spec.size("limit")),
              ::testing::AllOf(HasSubstr("limit"), HasSubstr("lots")));
  EXPECT_THAT(QUARRY_MESSAGE(InvalidArgument, spec.flag("check")),
              ::testing::AllOf(HasSubstr("check"), HasSubstr("maybe")));
}

TEST(Spec, ThatIsMalformedIsRefused) {
  for (const char* text : {"", " ", ":limit=1", "pool:=1", "pool:limit=", "pool:limit=1,LIMIT=2",
                           "pool,limit=1", "limit=1"}) {
    EXPECT_THROW(Spec{text}, InvalidArgument) << text;
  }
}

TEST(Spec, ThatParsesHasATidyFormThatParsesToTheSame) {
  constexpr std::string_view alphabet = "aaBB1::,,== ";
  std::mt19937 random(1);
  int parsed = 0;
  for (int i = 0; i < 5000; ++i) {
    std::string text = "a:";
    text.resize(2 + (random() % 9));
    for (std::size_t at = 2; at < text.size(); ++at)
      text[at] = alphabet[random() % alphabet.size()];
    std::optional<Spec> spec;
    try {
      spec.emplace(text);
    } catch (const InvalidArgument&) {
      continue;
    }
    ++parsed;
    const Spec again(spec->to_string());
    ASSERT_EQ(again.name(), spec->name()) << text;
    ASSERT_EQ(again.options(), spec->options()) << text;
  }
  EXPECT_GT(parsed, 200);
}

}  // namespace
}  // namespace quarry::test
