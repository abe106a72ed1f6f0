"""A report, open in headless Chromium."""

import shutil
from pathlib import Path

from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.ui import WebDriverWait

CHART = "const chart = document.querySelectorAll('#signals .chart')[arguments[0]];"


def start_browser():
    driver = shutil.which("chromedriver")
    assert driver, "the report's tests need chromium and chromedriver; scripts/test installs them"
    options = webdriver.ChromeOptions()
    for argument in (
        "--headless=new",
        "--window-size=1200,1000",
        "--no-sandbox",  # Chromium's sandbox does not start as root
        "--disable-dev-shm-usage",
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND",  # the page must work offline
    ):
        options.add_argument(argument)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    return webdriver.Chrome(options=options, service=webdriver.ChromeService(driver))


class Page:
    def __init__(self, browser, path):
        self.browser = browser
        browser.get(Path(path).resolve().as_uri())
        self.wait(lambda: self.script("return document.body.dataset.state") == "drawn")

    def script(self, source, *arguments):
        return self.browser.execute_script(source, *arguments)

    def wait(self, condition):
        def holds(_):
            assert self.browser.get_log("browser") == []
            return condition()

        return WebDriverWait(self.browser, 60, poll_frequency=0.05).until(holds)

    def find(self, selector):
        return self.browser.find_elements(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        return self.script(
            "return [...document.querySelectorAll(arguments[0])].map((e) => e.textContent)",
            selector,
        )

    def traces(self, chart=0):
        found = self.script(CHART + "return chart.data.map(({name, x, y}) => [name, x, y])", chart)
        return {name: list(zip(x, y, strict=True)) for name, x, y in found}

    def axis(self, name, chart=0):
        return self.script(CHART + "return chart.layout[arguments[1]]", chart, name)

    def mouse_at(self, x, y):
        """Moves the mouse to a point of the first chart, and returns the pending actions."""
        area = self.find("#signals .nsewdrag")[0]
        (left, right), (low, high) = self.axis("xaxis")["range"], self.axis("yaxis")["range"]
        across = ((x - left) / (right - left) - 0.5) * area.rect["width"]
        down = (0.5 - (y - low) / (high - low)) * area.rect["height"]
        actions = webdriver.ActionChains(self.browser, duration=20)
        return actions.move_to_element_with_offset(area, round(across), round(down))

    def hover(self, x, y):
        self.mouse_at(x, y).perform()
        return self.wait(lambda: self.texts("#signals .hovertext"))[0]
