/* What collrs logs in this process, at its default level. */
#ifndef LOG_H
#define LOG_H

/* From now on, each process that makes a communicator keeps its log where `logged` can read it. */
void keep_logs(void);
/* The number of lines that contain `text`. */
int logged(const char *text);

#endif
