"""The names of the storage test's measurements. Each has the label `path`."""

# In GB/s. A node's rates while all nodes work, and the whole job's, which have no `node` label.
WRITE = "storage_write"
READ = "storage_read"
WRITE_TOTAL = "storage_write_total"
READ_TOTAL = "storage_read_total"
# In GB/s. A node's rates while the others wait.
WRITE_ALONE = "storage_write_alone"
READ_ALONE = "storage_read_alone"
