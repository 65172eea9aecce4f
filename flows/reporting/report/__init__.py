"""The HTML report: one file that shows one run or several, and needs no network."""
