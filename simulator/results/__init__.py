"""What a plan's timeline means: results, comparisons, advice and run folders."""
