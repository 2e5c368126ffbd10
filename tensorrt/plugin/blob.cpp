#include "plugin/blob.h"

#include <bit>
#include <cstring>

#include "plugin/errors.h"

namespace foveal::trt {
namespace {

using Word = std::uint32_t;

static_assert(std::endian::native == std::endian::little);
constexpr std::string_view kMagic = "FOVL";
constexpr Word kFormat = 1;

void put(std::string& blob, Word word) { blob.append(reinterpret_cast<const char*>(&word), sizeof word); }

void put(std::string& blob, std::string_view name) {
  put(blob, name.size());
  blob += name;
}

class Reader {
 public:
  explicit Reader(std::string_view blob) : size_(blob.size()), rest_(blob) {}

  std::string_view bytes(std::size_t count, std::string_view what) {
    if (count > rest_.size()) refuse("the stored layer is truncated: its ", size_, " bytes end within ", what);
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }
  Word word(std::string_view what) {
    Word value = 0;
    std::memcpy(&value, bytes(sizeof value, what).data(), sizeof value);
    return value;
  }
  std::string_view name(std::string_view what) { return bytes(word(what), what); }
  std::size_t left() const { return rest_.size(); }

 private:
  std::size_t size_;
  std::string_view rest_;
};

}  // namespace

std::string write_blob(const PluginSpec& spec, const Values& values) {
  std::string fields;
  Word count = 0;
  for (std::size_t row = 0; row < values.size(); ++row) {
    const Field& field = spec.fields[row];
    if (field.optional && values[row].empty()) continue;
    const bool real = field.type == FieldType::kFloat32;
    put(fields, field.name);
    put(fields, Word(real ? FieldType::kFloat32 : FieldType::kInt32));
    put(fields, values[row].size());
    for (const double number : values[row]) put(fields, real ? std::bit_cast<Word>(float(number)) : Word(int(number)));
    ++count;
  }
  std::string blob(kMagic);
  put(blob, kFormat);
  put(blob, spec.identity.name);
  put(blob, count);
  return blob + fields;
}

std::vector<GivenField> read_blob(const PluginSpec& spec, std::string_view blob) {
  Reader reader(blob);
  if (reader.bytes(kMagic.size(), "the header") != kMagic) {
    refuse("the stored layer was written by another library's plugin of this name; build the engine again");
  }
  if (const Word format = reader.word("the header"); format != kFormat) {
    refuse("the stored layer has format ", format, format > kFormat ? ", which is newer than " : ", not ", kFormat,
           "; load the Foveal that built the engine, or build it again");
  }
  if (const std::string_view name = reader.name("the header"); name != spec.identity.name) {
    refuse("the stored layer belongs to the plugin ", name);
  }
  std::vector<GivenField> fields;
  for (Word count = reader.word("the header"); count > 0; --count) {
    if (fields.size() == spec.fields.size()) refuse("the stored layer has more than ", fields.size(), " fields");
    const std::string_view name = reader.name("a field's name");
    const auto type = FieldType(reader.word(name));
    if (type != FieldType::kInt32 && type != FieldType::kFloat32) refuse("the stored field ", name, " is ", type);
    const Word length = reader.word(name);
    fields.push_back({name, type, reader.bytes(sizeof(Word) * length, name).data(), length});
  }
  if (reader.left() > 0) refuse("the stored layer has ", reader.left(), " bytes after its last field");
  return fields;
}

}  // namespace foveal::trt
