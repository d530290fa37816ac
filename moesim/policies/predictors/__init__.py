"""What a cache and a prefetcher of one method both predict from."""
