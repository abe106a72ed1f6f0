#pragma once

// Files that the build puts into the program, each as text that ends in a zero byte.
extern "C" {
extern const char spikeguard_page_html[];
extern const char spikeguard_page_style[];
extern const char spikeguard_page_scripts[];
/// Empty where the build found no plotly.
extern const char spikeguard_page_plotly[];
}
