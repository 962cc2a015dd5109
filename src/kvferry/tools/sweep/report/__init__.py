"""From a work directory to the terminal's tables, the web page and the files that scripts read."""
