"""Files made from a profile: the HTML page, traces and tables. They know nothing but the profile."""
