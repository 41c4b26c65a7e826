/* collrsCommSplit. */
#include "calls.h"

static void check_place(collrsComm_t comm, int rank, int size) {
  int value;
  OK(collrsCommUserRank(comm, &value));
  CHECK(value == rank);
  OK(collrsCommCount(comm, &value));
  CHECK(value == size);
}

static void colours_and_keys(struct ranks *ranks) {
  static const int COLOURS[] = {7, 0, 7, COLLRS_SPLIT_NOCOLOR, 7, 0, INT_MAX, 7};
  static const int KEYS[] = {5, 1, -3, 0, 5, 1, 0, INT_MIN};
  static const int NEW_RANKS[] = {2, 0, 1, -1, 3, 1, 0, 0}, NEW_SIZES[] = {4, 2, 4, 0, 4, 2, 1, 4};
  int rank = ranks->rank;
  collrsComm_t part = ranks->comm;
  OK(collrsCommSplit(ranks->comm, COLOURS[rank], KEYS[rank], &part, NULL));
  CHECK((part == NULL) == (NEW_SIZES[rank] == 0));
  if (part) {
    check_place(part, NEW_RANKS[rank], NEW_SIZES[rank]);
    int members[4];
    OK(collrsAllGather(&rank, members, 1, collrsInt32, part, NULL));
    for (int i = 0; i < NEW_SIZES[rank]; i++)
      CHECK(COLOURS[members[i]] == COLOURS[rank] && NEW_RANKS[members[i]] == i);
  }
  check_usable(ranks->comm);
  OK(collrsCommDestroy(part));
}

TEST(split_by_colour_and_key) {
  run_ranks(PROCESSES, 8, colours_and_keys);
  run_ranks(THREADS, 8, colours_and_keys);
}

static void halve_repeatedly(struct ranks *ranks) {
  for (int rank = ranks->rank, size = ranks->size / 2; size > 0; size /= 2) {
    collrsComm_t half;
    OK(collrsCommSplit(ranks->comm, rank % 2, 0, &half, NULL));
    OK(collrsCommDestroy(ranks->comm));
    ranks->comm = half;
    rank /= 2;
    check_place(half, rank, size);
    check_usable(half);
  }
}

TEST(split_outlives_its_parent) { run_ranks(PROCESSES, 8, halve_repeatedly); }

/* One group holds two splits of each parent, and later calls on both children. */
static void grid(struct ranks *ranks) {
  collrsComm_t rows[6], columns[6];
  int row_sums[6], column_sums[6];
  OK(collrsGroupStart());
  for (int i = 0, rank = ranks->rank; i < ranks->held; i++, rank++) {
    OK(collrsCommSplit(ranks->comms[i], rank / 3, 0, &rows[i], NULL));
    OK(collrsCommSplit(ranks->comms[i], rank % 3, 0, &columns[i], NULL));
    row_sums[i] = column_sums[i] = 1 << rank;
  }
  OK(collrsGroupEnd());
  OK(collrsGroupStart());
  for (int i = 0; i < ranks->held; i++) {
    OK(collrsAllReduce(&row_sums[i], &row_sums[i], 1, collrsInt, collrsSum, rows[i], NULL));
    OK(collrsAllReduce(&column_sums[i], &column_sums[i], 1, collrsInt, collrsSum, columns[i],
                       NULL));
    OK(collrsCommDestroy(rows[i]));
    OK(collrsCommDestroy(columns[i]));
  }
  OK(collrsGroupEnd());
  for (int i = 0, rank = ranks->rank; i < ranks->held; i++, rank++)
    CHECK(row_sums[i] == 7 << rank / 3 * 3 && column_sums[i] == 9 << rank % 3);
}

TEST(split_in_a_group) {
  run_ranks(PROCESSES, 6, grid);
  run_ranks(ONE_THREAD, 6, grid);
}

static void without_blocking(int rank, int size) {
  collrsConfig_t config = COLLRS_CONFIG_INITIALIZER;
  config.blocking = 0;
  collrsComm_t parent, child, grandchild;
  RETURNS(collrsCommInitRankConfig(&parent, size, share_id(rank), rank, &config), collrsInProgress);
  OK(settle(parent));
  if (rank != 0) meet();
  RETURNS(collrsCommSplit(parent, 0, -rank, &child, NULL), collrsInProgress);
  if (rank == 0) {
    CHECK(child == NULL);
    REFUSED(collrsBarrier(parent, NULL), "in progress");
    meet();
  }
  OK(settle(parent));
  check_place(child, size - 1 - rank, size);
  RETURNS(collrsCommSplit(child, COLLRS_SPLIT_NOCOLOR, 0, &grandchild, NULL), collrsInProgress);
  OK(settle(child));
  CHECK(grandchild == NULL);
  check_usable(child);
  OK(collrsCommDestroy(child));
  OK(collrsCommDestroy(parent));
}

TEST(split_without_blocking) { run_processes(3, without_blocking); }
