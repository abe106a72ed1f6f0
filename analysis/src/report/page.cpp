#include "report/page.hpp"

#include <utility>

#include "commands/input_file.hpp"
#include "report/assets.hpp"
#include "spikeguard/errors.hpp"

namespace spikeguard::cli {
namespace {

std::string replace_all(std::string_view text, std::string_view from, std::string_view to) {
  std::string out;
  out.reserve(text.size());
  for (std::size_t at = text.find(from); at != std::string_view::npos; at = text.find(from)) {
    out.append(text.substr(0, at)).append(to);
    text.remove_prefix(at + from.size());
  }
  out.append(text);
  return out;
}

}  // namespace

std::string plotting_library(const std::optional<std::string>& file) {
  if (!file && spikeguard_page_plotly[0] == '\0') {
    throw InputError(
        "this spikeguard was built without plotly. Run `pip install plotly` and build again, or "
        "give that package's package_data/plotly.min.js to --plotly");
  }
  if (!file) return spikeguard_page_plotly;
  std::string text = read_text_file(*file);
  if (text.find("Plotly") == std::string::npos) {
    throw InputError("--plotly " + *file + " is not plotly.min.js");
  }
  return text;
}

std::string report_page(const Json& data, std::string_view plotly) {
  // Without a "<", no name from a log can end the script element that holds it.
  const std::string json = replace_all(dump_json(data), "<", "\\u003c");
  const std::string library = replace_all(plotly, "</script", "<\\/script");
  const std::pair<std::string_view, std::string_view> parts[] = {
      {"{{style}}", spikeguard_page_style},
      {"{{data}}", json},
      {"{{plotly}}", library},
      {"{{scripts}}", spikeguard_page_scripts}};

  std::string page;
  std::string_view rest = spikeguard_page_html;
  for (const auto& [mark, content] : parts) {
    const std::size_t at = rest.find(mark);
    page.append(rest.substr(0, at)).append(content);
    rest.remove_prefix(at + mark.size());
  }
  page.append(rest);
  return page;
}

}  // namespace spikeguard::cli
