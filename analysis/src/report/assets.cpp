// The assembler takes in megabytes at once, where a compiler would need many seconds.
#define SPIKEGUARD_FILE(path) ".incbin \"" path "\"\n"
#define SPIKEGUARD_PAGE_FILE(name) SPIKEGUARD_FILE(SPIKEGUARD_PAGE_FOLDER "/" name)
#define SPIKEGUARD_ASSET(symbol, files) \
  asm(".pushsection .rodata\n.global " #symbol "\n" #symbol ":\n" files ".byte 0\n.popsection")

asm("/* " SPIKEGUARD_ASSETS_HASH " */");

SPIKEGUARD_ASSET(spikeguard_page_html, SPIKEGUARD_PAGE_FILE("page.html"));
SPIKEGUARD_ASSET(spikeguard_page_style, SPIKEGUARD_PAGE_FILE("page.css"));
SPIKEGUARD_ASSET(spikeguard_page_scripts,
                 SPIKEGUARD_PAGE_FILE("run.js") SPIKEGUARD_PAGE_FILE("charts.js")
                     SPIKEGUARD_PAGE_FILE("trade_off.js") SPIKEGUARD_PAGE_FILE("page.js"));
#ifdef SPIKEGUARD_PLOTLY_JS
SPIKEGUARD_ASSET(spikeguard_page_plotly, SPIKEGUARD_FILE(SPIKEGUARD_PLOTLY_JS));
#else
SPIKEGUARD_ASSET(spikeguard_page_plotly, "");
#endif
