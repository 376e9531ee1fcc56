# A learnt vector for each category, in place of its one-hot.
embedding: 4
