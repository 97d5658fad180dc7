/* NCCL's logger takes variable arguments, which stable Rust cannot define. */

#include <stdarg.h>
#include <stdio.h>

int nccl_net_log_level;

void nccl_net_log(int level, unsigned long flags, const char *file, int line, const char *format, ...)
{
	char text[1024];
	va_list arguments;

	(void)flags, (void)file, (void)line;
	if (level > nccl_net_log_level)
		return;
	va_start(arguments, format);
	vsnprintf(text, sizeof(text), format, arguments);
	va_end(arguments);
	fprintf(stderr, "%s\n", text);
}
