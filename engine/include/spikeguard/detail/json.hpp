#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

#include <nlohmann/json.hpp>

namespace spikeguard {

/// Keeps keys in the order they were set, since people read these files.
using Json = nlohmann::ordered_json;

/// A double that round-trips: non-finite ones become "nan", "inf" and "-inf".
Json json_number(double value);
/// The reverse. Throws InputError for anything else.
double number_from_json(const Json& value);

/// One line of JSON. Bytes that are not UTF-8 are replaced.
std::string dump_json(const Json& value, int indent = -1);
/// Throws InputError that begins with `what`, also for a key that an object has twice.
Json parse_json(std::string_view text, std::string_view what);
/// The text is sound as far as it goes, but ends early. A typing error fails before the end.
bool is_unfinished_json(std::string_view text);

/// Typed access to an object's fields. Each error is an InputError that names the field.
/// A field that is null counts as missing. The object must outlive this.
class Fields {
 public:
  /// `prefix` goes before field names in errors, such as "loss.".
  explicit Fields(const Json& object, std::string prefix = {});

  bool has(std::string_view key) const;
  const Json& at(std::string_view key) const;
  const Json& array(std::string_view key) const;
  Fields object(std::string_view key) const;
  double number(std::string_view key) const;
  std::int64_t integer(std::string_view key) const;
  int small_integer(std::string_view key) const;
  bool boolean(std::string_view key) const;
  std::string text(std::string_view key) const;

  /// Overwrites `target` if the field is there. A null clears an optional.
  void read(std::string_view key, double& target) const;
  void read(std::string_view key, int& target) const;
  void read(std::string_view key, std::int64_t& target) const;
  void read(std::string_view key, bool& target) const;
  void read(std::string_view key, std::string& target) const;
  template <class T>
  void read(std::string_view key, std::optional<T>& target) const {
    if (has(key)) {
      read(key, target.emplace());
    } else if (object_->contains(key)) {
      target.reset();
    }
  }

  /// Refuses a `version` other than 1 to `newest`, and returns it.
  int version(int newest) const;
  /// Refuses any other key.
  void allow_only(std::initializer_list<std::string_view> keys) const;
  [[noreturn]] void refuse(std::string_view key, std::string_view rule) const;

  const Json& json() const { return *object_; }

 private:
  const Json* object_;
  std::string prefix_;
};

}  // namespace spikeguard
