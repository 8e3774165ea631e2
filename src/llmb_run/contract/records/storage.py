"""The names of the storage test's measurements and notes. All but the import have a `path`."""

WORKLOAD = "microbenchmark_storage"
# In GB/s. A node's rates while the others wait.
WRITE_ALONE = "storage_write_alone"
READ_ALONE = "storage_read_alone"
# A note on each of those has this fact: the rate that the node is compared with.
USUAL = "a peer's rate in GB/s was"
# In GB/s. A node's rates while all nodes work, and the whole job's, which have no `node` label.
WRITE = "storage_write_together"
READ = "storage_read_together"
WRITE_TOTAL = "storage_write_total"
READ_TOTAL = "storage_read_total"
# In files/s: a node's rates on small files, while all nodes work.
CREATE_FILES = "storage_create_files"
STAT_FILES = "storage_stat_files"
READ_FILES = "storage_read_files"
DELETE_FILES = "storage_delete_files"
# Healthy nodes differ widely in these, so none is compared with its peers.
UNEVEN = (WRITE, READ, STAT_FILES, DELETE_FILES)
# How many of NVIDIA's three tiers a shared file system reaches.
TIER = "storage_tier"
COLD_IMPORT = "cold_import"
# The values of the label `scope`: whether the other nodes see what one writes.
SHARED = "shared"
LOCAL = "local"

# The topic of a note about a path, which is the note's `device`, and the facts that it may have.
STORAGE = "storage"
# What was found, in words, and the nodes that went through the whole test, separated by commas.
SUMMARY = "summary"
TESTED = "tested"
# Why the node could not test the path, through no fault of its own.
UNTESTED = "untested"
# The same, if the path does not exist on any node.
ABSENT = "absent"
# What is wrong with the node's mount, or with the data that it read or wrote.
MOUNT = "storage_mount"
ANSWER = "storage_answer"
ACTIONS = {
    MOUNT: "Check the mount, the client's log, and the network to the file servers.",
    ANSWER: "Check the client, its network and the file servers before storing data here.",
}
