/* The contract: flags and device memory that two processes on one GPU share. */
#include "contract.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

static _Atomic uint32_t *page;
static int sockets[2];

enum { ROUNDS = 100, FLAG_WORDS = 32 };

/* Whether a context that waits gives the GPU up decides what a step costs on a shared one. Its name
 * has it run with the other timings, while the GPU is otherwise idle. */
static void ping_pong(int rank, int size) {
  use_device(0);
  CUfunction spin = load_probe("probe_spin");
  CUstream stream = new_stream();
  CUdeviceptr flags = register_page(page);
  CUdeviceptr own = flags + 4 * FLAG_WORDS * rank,
              other = flags + 4 * FLAG_WORDS * (size - 1 - rank);
  uint32_t turn = 0;
  for (int spins = 0; spins < 2; spins++) {
    meet();
    double start = seconds();
    for (int round = 0; round < ROUNDS; round++) {
      turn++;
      if (rank == 0) CU(cuStreamWriteValue32_v2(stream, other, turn, 0));
      if (spins) launch_probe(spin, own, turn, stream);
      else CU(cuStreamWaitValue32_v2(stream, own, turn, CU_STREAM_WAIT_VALUE_GEQ));
      if (rank == 1) CU(cuStreamWriteValue32_v2(stream, other, turn, 0));
    }
    FINISH(stream);
    CHECK(page[0] == turn && page[FLAG_WORDS] == turn);
    if (rank == 0)
      printf("figure: a round trip between two processes, with %s, took %.1f us\n",
             spins ? "spinning kernels" : "stream waits", (seconds() - start) / ROUNDS * 1e6);
  }
}

TEST(speed_ping_pong) {
  page = shared_memory(4096);
  run_processes(2, ping_pong);
}

/* Sends `file` if it is one, or else receives one. */
static int pass_file(int socket, int file) {
  union {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof file)];
  } control = {{CMSG_LEN(sizeof file), SOL_SOCKET, SCM_RIGHTS}};
  char byte = 0;
  struct iovec data = {&byte, 1};
  struct msghdr message = {NULL, 0, &data, 1, &control, sizeof control, 0};
  memcpy(CMSG_DATA(&control.header), &file, sizeof file);
  CHECK((file >= 0 ? sendmsg(socket, &message, 0) : recvmsg(socket, &message, 0)) == 1);
  memcpy(&file, CMSG_DATA(&control.header), sizeof file);
  return file;
}

static void share_mapping(int rank, int size) {
  use_device(0);
  if (rank < size - 1) *page = getpid();
  CUmemAllocationProp wish = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                              .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                              .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
  CUmemGenericAllocationHandle handle;
  size_t bytes;
  int file;
  CU(cuMemGetAllocationGranularity(&bytes, &wish, 0));
  if (rank == 0) {
    CU_GIVES(cuMemCreate(&handle, bytes + 4096, &wish, 0), CUDA_ERROR_INVALID_VALUE);
    CU(cuMemCreate(&handle, bytes, &wish, 0));
    CU(cuMemExportToShareableHandle(&file, handle, wish.requestedHandleTypes, 0));
    pass_file(sockets[0], file);
  } else {
    file = pass_file(sockets[1], -1);
    CU(cuMemImportFromShareableHandle(&handle, (void *)(intptr_t)file, wish.requestedHandleTypes));
  }
  close(file);
  CUdeviceptr mapped;
  CUmemAccessDesc access = {wish.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  CU(cuMemAddressReserve(&mapped, bytes, 0, 0, 0));
  CU(cuMemMap(mapped, bytes, 0, handle, 0));
  CU(cuMemRelease(handle));
  CU(cuMemSetAccess(mapped, bytes, &access, 1));
  CUipcMemHandle legacy;
  CU_GIVES(cuIpcGetMemHandle(&legacy, mapped), CUDA_ERROR_INVALID_VALUE);

  /* The memory outlives its maker. */
  if (rank == 0) {
    CU(cuMemsetD32_v2(mapped, 40, bytes / 4));
    FINISH(NULL);
    die();
  }
  AWAIT(kill(*page, 0) != 0);
  launch_probe(load_probe("probe_add"), mapped + bytes - 4, 2, NULL);
  CHECK(read_word(mapped) == 40 && read_word(mapped + bytes - 4) == 42);
  CU(cuMemUnmap(mapped, bytes));
  CU(cuMemAddressFree(mapped, bytes));
}

TEST(contract_mapping_between_processes) {
  page = shared_memory(4096);
  CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) == 0);
  run_processes(2, share_mapping);
}

static void share_allocation(int rank, int size) {
  use_device(0);
  CUipcMemHandle *handle = (CUipcMemHandle *)page;
  CUdeviceptr word = device_words(1);
  if (rank == 0) CU(cuIpcGetMemHandle(handle, word));
  meet();
  if (rank == size - 1) {
    CU(cuIpcOpenMemHandle_v2(&word, *handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    CU(cuMemsetD32_v2(word, 9, 1));
    FINISH(NULL);
    CU(cuIpcCloseMemHandle(word));
  }
  meet();
  if (rank == 0) CHECK(read_word(word) == 9);
}

TEST(contract_legacy_ipc) {
  page = shared_memory(4096);
  run_processes(2, share_allocation);
}
