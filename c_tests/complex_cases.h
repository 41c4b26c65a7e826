/* Every collective on a language's own complex type, against that language's arithmetic. The parts
 * are small integers, so every order of operations gives the same result.
 *
 * Define NAME, COMPLEX_TYPE, DATATYPE and MAKE(real, imaginary), then include this. */

static void NAME(struct ranks *ranks) {
  enum { COUNT = 67, MOST_RANKS = 4 };
  static COMPLEX_TYPE all[MOST_RANKS][MOST_RANKS * COUNT], out[MOST_RANKS * COUNT];
  int rank = ranks->rank, size = ranks->size, last = size - 1, total = size * COUNT;
  collrsComm_t comm = ranks->comm;
  for (int from = 0; from < size; from++)
    for (int i = 0; i < total; i++) all[from][i] = MAKE((i + from) % 7 - 3, i * (from + 2) % 5 - 2);
  COMPLEX_TYPE *in = all[rank], scalar = MAKE(rank, 2);

  collrsRedOp_t ops[] = {collrsSum, collrsProd, collrsAvg, collrsSum};
  OK(collrsRedOpCreatePreMulSum(&ops[3], &scalar, DATATYPE, collrsScalarHostImmediate, comm));
  for (int op = 0; op < 4; op++)
    for (int call = 0; call < 3; call++) {
      if (call == 0) OK(collrsAllReduce(in, out, total, DATATYPE, ops[op], comm, NULL));
      if (call == 1) OK(collrsReduce(in, out, total, DATATYPE, ops[op], last, comm, NULL));
      if (call == 2) OK(collrsReduceScatter(in, out, COUNT, DATATYPE, ops[op], comm, NULL));
      for (int i = 0; i < (call == 2 ? COUNT : call == 0 || rank == last ? total : 0); i++) {
        COMPLEX_TYPE expected = MAKE(op == 1, 0);
        for (int from = 0; from < size; from++) {
          COMPLEX_TYPE value = all[from][call == 2 ? rank * COUNT + i : i];
          if (op == 1) expected *= value;
          else expected += op == 3 ? value * MAKE(from, 2) : value;
        }
        CHECK(out[i] == (op == 2 ? expected / MAKE(size, 0) : expected));
        out[i] = MAKE(99, 99);
      }
    }

  OK(collrsBroadcast(in, out, total, DATATYPE, last, comm, NULL));
  for (int i = 0; i < total; i++) CHECK(out[i] == all[last][i]);
  OK(collrsAllGather(in, out, COUNT, DATATYPE, comm, NULL));
  for (int i = 0; i < total; i++) CHECK(out[i] == all[i / COUNT][i % COUNT]);
  OK(collrsAlltoAll(in, out, COUNT, DATATYPE, comm, NULL));
  for (int i = 0; i < total; i++) CHECK(out[i] == all[i / COUNT][rank * COUNT + i % COUNT]);
  OK(collrsGather(in, out, COUNT, DATATYPE, last, comm, NULL));
  for (int i = 0; i < total && rank == last; i++) CHECK(out[i] == all[i / COUNT][i % COUNT]);
  OK(collrsScatter(in, out, COUNT, DATATYPE, last, comm, NULL));
  for (int i = 0; i < COUNT; i++) CHECK(out[i] == all[last][rank * COUNT + i]);
  OK(collrsGroupStart());
  OK(collrsSend(in, total, DATATYPE, (rank + 1) % size, comm, NULL));
  OK(collrsRecv(out, total, DATATYPE, (rank + last) % size, comm, NULL));
  OK(collrsGroupEnd());
  for (int i = 0; i < total; i++) CHECK(out[i] == all[(rank + last) % size][i]);
}

#undef NAME
#undef COMPLEX_TYPE
#undef DATATYPE
