// A provider of libfabric that moves messages over Unix sockets, and aborts a client that breaks a rule
// of efa or cxi. It also takes every liberty that their manuals allow: it reads a send's buffer late,
// completes in any order, writes to contexts, and refuses operations at random.
//
//   STRICT_AS=efa   Contexts, the provider's keys, nothing to wait on, and signal handlers. A send to a
//                   process that has ended never completes.
//   STRICT_AS=cxi   Memory bound to the endpoint, the client's keys, one piece a message, 48-bit tags,
//                   and a descriptor that is silent unless fi_trywait has armed it.
//   STRICT_PINS=1   Registration counts against the limit on locked memory.

#include <errno.h>
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_tagged.h>
#include <rdma/providers/fi_prov.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <unistd.h>

enum { LARGEST = 300 << 10, INJECT = 192, QUEUE = 128, MOST_PEERS = 1024, SCRIBBLE = 0xa5 };

#define REQUIRE(rule) \
  ((rule) ? (void)0 : (fprintf(stderr, "strict: the client breaks the rule %s\n", #rule), abort()))
#define OWNER(pointer, member) ((struct domain *)((char *)(pointer) - offsetof(struct domain, member)))

static bool is_cxi;

struct region {
  struct fid_mr mr;
  struct domain *domain;
  struct region *next;
  const char *start;
  size_t len, uses;
  uint64_t access;
  bool is_bound, is_enabled;
};

// A send, a receive, or a message that has found no receive yet.
struct operation {
  struct operation *next;
  struct iovec pieces[2];
  struct region *regions[2];
  void *context;
  uint64_t tag, ignore, flags;
  size_t peer, len;
  int error;
  // An injected message, or one that has arrived.
  char *copy;
};

// A domain has one object of each other kind.
struct domain {
  struct fid_domain domain;
  struct fid_av av;
  struct fid_cq cq;
  struct fid_ep ep;
  atomic_bool is_busy;
  pid_t pid;
  uint64_t name, random, passes;
  int socket, epoll, children;
  bool has_av, has_cq, is_enabled, has_ep;
  struct region *regions;
  size_t pinned, peer_count, capacity, outstanding;
  struct peer {
    uint64_t name, blocked_in, asked_in;
    int socket;
  } peers[MOST_PEERS];
  struct operation *sends, *receives, *unexpected, *done;
};

static void leave(struct domain **it) { atomic_store(&(*it)->is_busy, false); }

static struct domain *enter(struct domain *it) {
  bool is_alone = !atomic_exchange(&it->is_busy, true), is_not_forked = it->pid == getpid();
  REQUIRE(is_alone && is_not_forked);
  return it;
}

#define ENTER(domain_) __attribute__((cleanup(leave))) struct domain *it = enter(domain_)

static bool one_in(struct domain *it, unsigned count) {
  it->random = it->random * 6364136223846793005u + 1442695040888963407u;
  return (it->random >> 33) % count == 0;
}

static void append(struct operation **list, struct operation *operation) {
  while (*list) list = &(*list)->next;
  operation->next = NULL;
  *list = operation;
}

static struct operation *take(struct operation **place) {
  struct operation *operation = *place;
  *place = operation->next;
  return operation;
}

static void discard(struct operation *operation) {
  for (int i = 0; i < 2; i++)
    if (operation->regions[i]) operation->regions[i]->uses--;
  free(operation->copy);
  free(operation);
}

static socklen_t place_of(uint64_t name, struct sockaddr_un *place) {
  *place = (struct sockaddr_un){.sun_family = AF_UNIX};
  return offsetof(struct sockaddr_un, sun_path) + 1 + sprintf(place->sun_path + 1, "strict-%016lx", name);
}

// Memory.

static int close_region(struct fid *fid) {
  struct region *region = (struct region *)fid, **place;
  ENTER(region->domain);
  // cxi's endpoint cannot close first, so memory that is in use takes the endpoint down with it.
  REQUIRE(is_cxi || region->uses == 0);
  if (region->uses) it->is_enabled = false;
  for (place = &it->regions; *place != region;) place = &(*place)->next;
  *place = region->next;
  it->pinned -= region->len;
  if (!region->uses) free(region);
  return 0;
}

static int bind_region(struct fid *fid, struct fid *to, uint64_t flags) {
  struct region *region = (struct region *)fid;
  REQUIRE(is_cxi && to == &region->domain->ep.fid && !flags && region->domain->is_enabled);
  region->is_bound = true;
  return 0;
}

static int control_region(struct fid *fid, int command, void *) {
  struct region *region = (struct region *)fid;
  REQUIRE(command == FI_ENABLE && region->is_bound);
  region->is_enabled = true;
  return 0;
}

static int register_memory(struct fid *fid, const void *start, size_t len, uint64_t access, uint64_t offset,
                           uint64_t key, uint64_t flags, struct fid_mr **mr, void *) {
  static struct fi_ops ops = {.size = sizeof ops, .close = close_region, .bind = bind_region, .control = control_region};
  ENTER((struct domain *)fid);
  bool is_whole_pages = ((uintptr_t)start | len) % sysconf(_SC_PAGESIZE) == 0;
  REQUIRE(is_whole_pages && !offset && !flags && !(access & ~(FI_SEND | FI_RECV)));
  for (struct region *other = it->regions; other; other = other->next)
    if (is_cxi && (other->mr.key == key || key >> 32)) return -FI_ENOKEY;
  struct rlimit limit;
  if (getenv("STRICT_PINS") && !getrlimit(RLIMIT_MEMLOCK, &limit) && it->pinned + len > limit.rlim_cur)
    return -FI_ENOMEM;
  struct region *region = malloc(sizeof *region);
  *region = (struct region){{{FI_CLASS_MR, NULL, &ops}, region, key}, it, it->regions, start, len, 0, access, false, !is_cxi};
  it->regions = region;
  it->pinned += len;
  *mr = &region->mr;
  return 0;
}

static struct region *use(struct domain *it, struct iovec piece, void *descriptor, uint64_t access) {
  struct region *region = it->regions;
  while (region && region != descriptor) region = region->next;
  const char *start = piece.iov_base;
  REQUIRE(region && region->is_enabled && (region->access & access));
  REQUIRE(region->start <= start && start + piece.iov_len <= region->start + region->len);
  region->uses++;
  return region;
}

// Messages.

static ssize_t post(struct domain *it, struct operation wanted, void **descriptors, size_t count) {
  bool is_send = wanted.flags == FI_SEND;
  REQUIRE(it->is_enabled && count <= (is_cxi ? 1 : 2) && (!is_send || wanted.peer < it->peer_count));
  REQUIRE(!is_cxi || (wanted.tag | wanted.ignore) >> 48 == 0);
  REQUIRE(wanted.pieces[0].iov_len + wanted.pieces[1].iov_len <= LARGEST);
  struct operation **list = is_send ? &it->sends : &it->receives;
  size_t queued = 0;
  for (struct operation *other = *list; other; other = other->next)
    queued += !is_send || other->peer == wanted.peer;
  if (is_send && !it->peers[wanted.peer].asked_in) it->peers[wanted.peer].asked_in = it->passes;
  // A first send waits for progress.
  if (queued >= QUEUE || one_in(it, 16) || (is_send && it->peers[wanted.peer].asked_in == it->passes))
    return -FI_EAGAIN;
  if (descriptors) {
    struct operation *all[] = {it->sends, it->receives, it->done};
    for (int i = 0; i < 3; i++)
      for (struct operation *other = all[i]; other; other = other->next) REQUIRE(other->context != wanted.context);
    REQUIRE(wanted.context && ++it->outstanding <= it->capacity);
    memset(wanted.context, SCRIBBLE, sizeof(struct fi_context2));
    for (size_t i = 0; i < count; i++) wanted.regions[i] = use(it, wanted.pieces[i], descriptors[i], wanted.flags);
  } else {
    wanted.copy = memcpy(malloc(INJECT), wanted.pieces[0].iov_base, wanted.pieces[0].iov_len);
    wanted.pieces[0].iov_base = wanted.copy;
  }
  append(list, memcpy(malloc(sizeof wanted), &wanted, sizeof wanted));
  return 0;
}

static void transmit(struct domain *it) {
  it->passes++;
  for (struct operation **place = &it->sends; *place;) {
    struct operation *send = *place;
    struct peer *peer = &it->peers[send->peer];
    struct sockaddr_un to;
    struct iovec pieces[] = {{&send->tag, sizeof send->tag}, send->pieces[0], send->pieces[1]};
    struct msghdr message = {.msg_name = &to, .msg_namelen = place_of(peer->name, &to), .msg_iov = pieces, .msg_iovlen = 3};
    bool waits = peer->blocked_in == it->passes || (send->context && one_in(it, 2));
    if (!waits && sendmsg(peer->socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL) < 0) {
      waits = errno == EAGAIN || !is_cxi;
      send->error = waits ? 0 : FI_EHOSTUNREACH;
    }
    if (waits) {
      peer->blocked_in = it->passes;
      place = &send->next;
    } else if (take(place)->context) {
      append(&it->done, send);
    } else {
      discard(send);
    }
  }
}

static void progress(struct domain *it) {
  transmit(it);
  for (ssize_t len; (len = recv(it->socket, NULL, 0, MSG_DONTWAIT | MSG_PEEK | MSG_TRUNC)) >= 0;) {
    struct operation *message = calloc(1, sizeof *message);
    message->len = len - sizeof message->tag;
    struct iovec pieces[] = {{&message->tag, sizeof message->tag}, {message->copy = malloc(len), len}};
    REQUIRE(readv(it->socket, pieces, 2) == len);
    append(&it->unexpected, message);
  }
  for (struct operation **place = &it->unexpected; *place;) {
    struct operation **receive = &it->receives;
    while (*receive && ((*receive)->tag ^ (*place)->tag) & ~(*receive)->ignore) receive = &(*receive)->next;
    if (!*receive) {
      place = &(*place)->next;
      continue;
    }
    struct operation *matched = take(receive), *message = take(place);
    matched->copy = message->copy;
    matched->len = message->len;
    matched->error = message->len > matched->pieces[0].iov_len ? FI_ETRUNC : 0;
    free(message);
    append(&it->done, matched);
  }
}

static ssize_t receive(struct fid_ep *ep, void *data, size_t len, void *descriptor, fi_addr_t from, uint64_t tag,
                       uint64_t ignore, void *context) {
  ENTER(OWNER(ep, ep));
  REQUIRE(from == FI_ADDR_UNSPEC);
  struct operation wanted = {.pieces = {{data, len}}, .context = context, .tag = tag, .ignore = ignore, .flags = FI_RECV};
  return post(it, wanted, &descriptor, 1);
}

static ssize_t send_pieces(struct fid_ep *ep, const struct iovec *pieces, void **descriptors, size_t count,
                           fi_addr_t to, uint64_t tag, void *context) {
  ENTER(OWNER(ep, ep));
  // An address is no index.
  struct operation wanted = {.pieces = {pieces[0]}, .context = context, .tag = tag, .flags = FI_SEND, .peer = ~to - 1};
  if (count > 1) wanted.pieces[1] = pieces[1];
  ssize_t result = post(it, wanted, descriptors, count);
  // A card takes an injected message at once.
  if (!descriptors && !result) transmit(it);
  return result;
}

static ssize_t send_one(struct fid_ep *ep, const void *data, size_t len, void *descriptor, fi_addr_t to,
                        uint64_t tag, void *context) {
  return send_pieces(ep, &(struct iovec){(void *)data, len}, &descriptor, 1, to, tag, context);
}

static ssize_t inject(struct fid_ep *ep, const void *data, size_t len, fi_addr_t to, uint64_t tag) {
  REQUIRE(len <= INJECT);
  return send_pieces(ep, &(struct iovec){(void *)data, len}, NULL, 1, to, tag, NULL);
}

// Completions.

static void *complete(struct domain *it, struct operation *operation) {
  unsigned char *context = operation->context;
  for (size_t i = 0; i < sizeof(struct fi_context2); i++) REQUIRE(context[i] == SCRIBBLE);
  if (operation->flags == FI_RECV && !operation->error)
    memcpy(operation->pieces[0].iov_base, operation->copy, operation->len);
  it->outstanding--;
  discard(operation);
  return context;
}

static ssize_t read_queue(struct fid_cq *cq, void *entries, size_t most) {
  ENTER(OWNER(cq, cq));
  REQUIRE(it->is_enabled);
  epoll_ctl(it->epoll, EPOLL_CTL_MOD, it->socket, &(struct epoll_event){0});
  progress(it);
  if (it->done && it->done->error) return -FI_EAVAIL;
  size_t count = 0;
  for (struct operation **place = &it->done; *place && count < most;) {
    if ((*place)->error || ((*place)->next && one_in(it, 3))) {
      place = &(*place)->next;
      continue;
    }
    struct fi_cq_msg_entry entry = {NULL, (*place)->flags | FI_TAGGED, (*place)->len};
    entry.op_context = complete(it, take(place));
    ((struct fi_cq_msg_entry *)entries)[count++] = entry;
  }
  return count ? (ssize_t)count : -FI_EAGAIN;
}

static ssize_t read_error(struct fid_cq *cq, struct fi_cq_err_entry *entry, uint64_t) {
  ENTER(OWNER(cq, cq));
  REQUIRE(it->done && it->done->error && !entry->err_data_size);
  entry->err = it->done->error;
  entry->op_context = complete(it, take(&it->done));
  return 1;
}

static int try_wait(struct fid_fabric *, struct fid **fids, int count) {
  REQUIRE(is_cxi && count == 1 && fids[0]->fclass == FI_CLASS_CQ);
  ENTER(OWNER(fids[0], cq));
  progress(it);
  if (it->done || it->sends) return -FI_EAGAIN;
  return epoll_ctl(it->epoll, EPOLL_CTL_MOD, it->socket, &(struct epoll_event){.events = EPOLLIN});
}

// Objects.

static int close_object(struct fid *fid) {
  if (fid->fclass == FI_CLASS_FABRIC) return 0;
  struct domain *it = fid->context;
  REQUIRE(it->pid == getpid());
  if (fid->fclass == FI_CLASS_DOMAIN) {
    REQUIRE(!it->children && !it->regions);
    close(it->epoll);
    free(it);
    return 0;
  }
  if (fid->fclass == FI_CLASS_EP) {
    if (is_cxi && it->regions) return -FI_EBUSY;
    struct operation **all[] = {&it->sends, &it->receives, &it->unexpected, &it->done};
    for (int i = 0; i < 4; i++)
      while (*all[i]) discard(take(all[i]));
    for (size_t i = 0; i < it->peer_count; i++) close(it->peers[i].socket);
    close(it->socket);
    it->has_ep = it->is_enabled = false;
  }
  REQUIRE(!it->has_ep);
  it->children--;
  return 0;
}

static int bind_object(struct fid *fid, struct fid *other, uint64_t flags) {
  struct domain *it = fid->context;
  REQUIRE(fid == &it->ep.fid && !it->is_enabled);
  it->has_av |= other == &it->av.fid;
  // efa has no selective completion.
  it->has_cq |= other == &it->cq.fid && flags == (FI_SEND | FI_RECV);
  return 0;
}

static void take_over(int) { _exit(77); }

static int control_object(struct fid *fid, int command, void *argument) {
  struct domain *it = fid->context;
  if (fid == &it->cq.fid && command == FI_GETWAIT && is_cxi) return *(int *)argument = it->epoll, 0;
  REQUIRE(fid == &it->ep.fid && command == FI_ENABLE && it->has_av && it->has_cq);
  if (!is_cxi) signal(SIGTERM, take_over), signal(SIGBUS, take_over);
  it->is_enabled = true;
  return 0;
}

static struct fi_ops object_ops = {.size = sizeof object_ops, .close = close_object, .bind = bind_object, .control = control_object};

static struct fid child(struct domain *it, size_t class) {
  it->children++;
  return (struct fid){class, it, &object_ops};
}

static int insert(struct fid_av *av, const void *address, size_t count, fi_addr_t *result, uint64_t, void *) {
  ENTER(OWNER(av, av));
  REQUIRE(count == 1 && it->peer_count < MOST_PEERS);
  struct peer *peer = &it->peers[it->peer_count];
  memcpy(&peer->name, address, sizeof peer->name);
  if ((peer->socket = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0)) < 0) return -errno;
  setsockopt(peer->socket, SOL_SOCKET, SO_SNDBUF, &(int){LARGEST}, sizeof(int));
  *result = ~(fi_addr_t)++it->peer_count;
  return 1;
}

static int open_av(struct fid_domain *domain, struct fi_av_attr *attr, struct fid_av **av, void *) {
  static struct fi_ops_av ops = {.size = sizeof ops, .insert = insert};
  struct domain *it = (struct domain *)domain;
  REQUIRE(!attr->flags && !attr->name);
  *(*av = &it->av) = (struct fid_av){child(it, FI_CLASS_AV), &ops};
  return 0;
}

static int open_cq(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **cq, void *) {
  static struct fi_ops_cq ops = {.size = sizeof ops, .read = read_queue, .readerr = read_error};
  struct domain *it = (struct domain *)domain;
  REQUIRE(attr->format == FI_CQ_FORMAT_MSG);
  if (!is_cxi && attr->wait_obj != FI_WAIT_NONE) return -FI_ENOSYS;
  it->capacity = attr->size;
  *(*cq = &it->cq) = (struct fid_cq){child(it, FI_CLASS_CQ), &ops};
  return 0;
}

static int get_name(fid_t fid, void *address, size_t *len) {
  struct domain *it = fid->context;
  REQUIRE(it->is_enabled && *len >= sizeof it->name);
  memcpy(address, &it->name, *len = sizeof it->name);
  return 0;
}

static int open_endpoint(struct fid_domain *domain, struct fi_info *, struct fid_ep **ep, void *) {
  static struct fi_ops_cm cm = {.size = sizeof cm, .getname = get_name};
  static struct fi_ops_tagged tagged = {.size = sizeof tagged, .recv = receive, .send = send_one, .sendv = send_pieces, .inject = inject};
  struct domain *it = (struct domain *)domain;
  struct sockaddr_un place;
  REQUIRE(!it->has_ep && getrandom(&it->name, sizeof it->name, 0) > 0);
  it->socket = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  if (bind(it->socket, (struct sockaddr *)&place, place_of(it->name, &place))) return -errno;
  epoll_ctl(it->epoll, EPOLL_CTL_ADD, it->socket, &(struct epoll_event){0});
  it->random = it->name;
  it->has_ep = true;
  *(*ep = &it->ep) = (struct fid_ep){.fid = child(it, FI_CLASS_EP), .cm = &cm, .tagged = &tagged};
  return 0;
}

static int open_domain(struct fid_fabric *, struct fi_info *, struct fid_domain **domain, void *) {
  static struct fi_ops_domain ops = {.size = sizeof ops, .av_open = open_av, .cq_open = open_cq, .endpoint = open_endpoint};
  static struct fi_ops_mr mr = {.size = sizeof mr, .reg = register_memory};
  struct domain *it = calloc(1, sizeof *it);
  it->pid = getpid();
  it->passes = 1;
  it->epoll = epoll_create1(EPOLL_CLOEXEC);
  *(*domain = &it->domain) = (struct fid_domain){{FI_CLASS_DOMAIN, it, &object_ops}, &ops, &mr};
  return 0;
}

static int open_fabric(struct fi_fabric_attr *, struct fid_fabric **result, void *) {
  static struct fi_ops_fabric ops = {.size = sizeof ops, .domain = open_domain, .trywait = try_wait};
  static struct fid_fabric fabric = {.fid = {FI_CLASS_FABRIC, NULL, &object_ops}, .ops = &ops};
  *result = &fabric;
  return 0;
}

// A slow card, and then two fast ones.
static int get_info(uint32_t, const char *, const char *, uint64_t, const struct fi_info *hints, struct fi_info **list) {
  static struct fi_link_attr links[] = {{.speed = 25e9}, {.speed = 200e9}, {.speed = 200e9}};
  static struct fid_nic nics[] = {{.link_attr = links}, {.link_attr = links + 1}, {.link_attr = links + 2}};
  uint64_t mode = is_cxi ? 0 : FI_CONTEXT2;
  int mr_mode = FI_MR_ALLOCATED | (is_cxi ? FI_MR_ENDPOINT : FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_PROV_KEY);
  if (!hints || hints->ep_attr->type != FI_EP_RDM || (hints->caps & ~(FI_TAGGED | FI_SEND | FI_RECV)) ||
      (mode & ~hints->mode) || (mr_mode & ~hints->domain_attr->mr_mode) || hints->tx_attr->comp_order ||
      (hints->tx_attr->msg_order & ~FI_ORDER_SAS) || hints->ep_attr->max_msg_size > LARGEST ||
      hints->domain_attr->data_progress == FI_PROGRESS_AUTO)
    return -FI_ENODATA;
  for (int card = 0; card < 3; card++, list = &(*list)->next) {
    struct fi_info *info = *list = fi_allocinfo();
    info->caps = FI_TAGGED | FI_SEND | FI_RECV;
    info->mode = mode;
    info->addr_format = is_cxi ? FI_ADDR_CXI : FI_ADDR_EFA;
    info->nic = &nics[card];
    *info->tx_attr = (struct fi_tx_attr){.inject_size = INJECT, .size = QUEUE, .iov_limit = is_cxi ? 1 : 2};
    *info->ep_attr = (struct fi_ep_attr){.type = FI_EP_RDM, .max_msg_size = LARGEST};
    info->ep_attr->mem_tag_format = 0xaaaaaaaaaaaaaaaa >> (is_cxi ? 16 : 0);
    info->domain_attr->mr_mode = mr_mode;
    info->fabric_attr->name = strdup("strict");
    REQUIRE(asprintf(&info->domain_attr->name, "card%d", card) > 0);
  }
  return 0;
}

struct fi_provider *fi_prov_ini(void) {
  static struct fi_provider provider = {
      .version = 1, .fi_version = FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION), .name = "strict",
      .getinfo = get_info, .fabric = open_fabric};
  const char *model = getenv("STRICT_AS");
  is_cxi = model && !strcmp(model, "cxi");
  return &provider;
}
