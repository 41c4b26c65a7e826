/* An LD_AUDIT module that answers a request for NCCL by path, as `import torch` makes, with the
 * libnccl.so.2 that was loaded first: the one that `collrs run --nccl` preloads.
 *
 * It lives in a namespace of its own, and uses no C library so that none is loaded there. */
#define _GNU_SOURCE
#include <link.h>

static char *stand_in;

/* What follows "/libnccl.so" in the last part of `path`, or NULL if that is something else. */
static const char *nccl_suffix(const char *path) {
  const char *name = 0;
  for (; *path; path++)
    if (*path == '/') name = path + 1;
  for (const char *wanted = "libnccl.so"; name && *wanted; wanted++)
    name = *name == *wanted ? name + 1 : 0;
  return name;
}

unsigned int la_version(unsigned int version) {
  return version < LAV_CURRENT ? version : LAV_CURRENT;
}

unsigned int la_objopen(struct link_map *map, Lmid_t space, uintptr_t *cookie) {
  (void)cookie;
  const char *suffix = nccl_suffix(map->l_name);
  if (!stand_in && space == LM_ID_BASE && suffix && *suffix == '.') stand_in = map->l_name;
  return 0;
}

char *la_objsearch(const char *name, uintptr_t *cookie, unsigned int flag) {
  (void)cookie;
  return stand_in && flag == LA_SER_ORIG && nccl_suffix(name) ? stand_in : (char *)name;
}
