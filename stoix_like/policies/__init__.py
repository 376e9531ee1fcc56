"""Opens trained policies, and evaluates, films, records, exports or fine-tunes them."""
