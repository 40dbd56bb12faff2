"""The HTML report and the calculator pages. Python does every sum; the browser only shows it."""
