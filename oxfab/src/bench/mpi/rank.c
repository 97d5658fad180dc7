/* One rank of `oxfab bench mpi`. Between samples it sleeps on a socket, so that other jobs get the CPUs.
 * It reads lines of "PATTERN SIZE TOUCH", and answers each with the nanoseconds that a message took. */

#define _GNU_SOURCE
#include <mpi.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>

#define WORLD MPI_COMM_WORLD
enum { ARENA = 8 * (4 << 20) + 4096, DEPTH = 999, SIGNAL = 2000 };

static int rank, peer, size, touch;
static unsigned char *arena;
static MPI_Request requests[DEPTH];

static void fail(const char *what)
{
	fprintf(stderr, "rank %d: %s\n", rank, what);
	MPI_Abort(WORLD, 1);
}

static unsigned char *slot(int index) { return arena + (size_t)index * ((size + 63) & ~63); }

static void fill(unsigned char *buffer, int stamp)
{
	if (touch)
		memset(buffer, stamp, size);
}

/* Every byte equals the first if the buffer equals itself moved on by one. */
static void check(const unsigned char *buffer, int stamp)
{
	if (touch && (buffer[0] != (unsigned char)stamp || memcmp(buffer, buffer + 1, size - 1) != 0))
		fail("a message arrived with the wrong data");
}

static void signal_from(int sender)
{
	if (rank == sender)
		MPI_Send(NULL, 0, MPI_BYTE, peer, SIGNAL, WORLD);
	else
		MPI_Recv(NULL, 0, MPI_BYTE, peer, SIGNAL, WORLD, MPI_STATUS_IGNORE);
}

/* Each pattern does one round, and returns the number of messages in it. */
static int latency(int round)
{
	for (int sender = 0; sender < 2; sender++) {
		if (rank == sender) {
			fill(slot(0), round);
			MPI_Send(slot(0), size, MPI_BYTE, peer, 0, WORLD);
		} else {
			MPI_Recv(slot(1), size, MPI_BYTE, peer, 0, WORLD, MPI_STATUS_IGNORE);
			check(slot(1), round);
		}
	}
	return 2;
}

static void post_sends(int count, int distinct_tags, int round)
{
	for (int index = 0; index < count; index++) {
		fill(slot(index), round + index);
		MPI_Isend(slot(index), size, MPI_BYTE, peer, distinct_tags ? index : 0, WORLD, &requests[index]);
	}
}

static void post_receives(int count, int distinct_tags)
{
	for (int turn = 0; turn < count; turn++) {
		int index = distinct_tags ? count - 1 - turn : turn;
		MPI_Irecv(slot(index), size, MPI_BYTE, peer, distinct_tags ? index : 0, WORLD, &requests[index]);
	}
}

static int finish(int count, int round)
{
	MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
	for (int index = 0; rank == 1 && index < count; index++)
		check(slot(index), round + index);
	return count;
}

/* The receives are posted before the sender starts. */
static int expected(int count, int distinct_tags, int round)
{
	if (rank == 1)
		post_receives(count, distinct_tags);
	signal_from(1);
	if (rank == 0)
		post_sends(count, distinct_tags, round);
	return finish(count, round);
}

static int stream(int round) { return expected(size > 65536 ? 8 : 64, 0, round); }
static int deep(int round) { return expected(DEPTH, 1, round); }

static int deep_unexpected(int round)
{
	if (rank == 0)
		post_sends(DEPTH, 1, round);
	signal_from(0);
	if (rank == 1)
		post_receives(DEPTH, 1);
	finish(DEPTH, round);
	signal_from(1);
	return DEPTH;
}

static double run(int (*pattern)(int), int rounds)
{
	long messages = 0;
	MPI_Barrier(WORLD);
	double start = MPI_Wtime();
	for (int round = 0; round < rounds; round++)
		messages += pattern(round + 1);
	signal_from(1);
	return (MPI_Wtime() - start) * 1e9 / messages;
}

static double sample(const char *name, int touched)
{
	int (*pattern)(int) = !strcmp(name, "Latency") ? latency : !strcmp(name, "Stream") ? stream :
			      !strcmp(name, "Deep")    ? deep : deep_unexpected;
	/* The first round checks the data, whether or not the timed ones do. */
	touch = 1;
	long bytes_a_round = (long)pattern(0) * (size + 4096);
	touch = touched;
	int rounds = 2 + (16 << 20) / bytes_a_round;
	run(pattern, 1 + rounds / 4);
	return run(pattern, rounds);
}

/* Arguments: the socket's path, and the CPU of each rank. */
int main(int argc, char **argv)
{
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(WORLD, &rank);
	peer = 1 - rank;

	cpu_set_t cpus;
	CPU_ZERO(&cpus);
	CPU_SET(atoi(argv[2 + rank]), &cpus);
	if (sched_setaffinity(0, sizeof cpus, &cpus) != 0)
		fail("the CPU is not available");
	if (!(arena = aligned_alloc(4096, ARENA)))
		fail("no memory");
	memset(arena, 0, ARENA);

	struct sockaddr_un address = {.sun_family = AF_UNIX};
	snprintf(address.sun_path, sizeof address.sun_path, "%s", argv[1]);
	int channel = socket(AF_UNIX, SOCK_STREAM, 0);
	if (connect(channel, (struct sockaddr *)&address, sizeof address) != 0)
		fail("oxfab's socket is not there");

	FILE *commands = fdopen(channel, "r");
	char name[32];
	int touched;
	while (fscanf(commands, "%31s %d %d", name, &size, &touched) == 3)
		dprintf(channel, "%f\n", sample(name, touched));
	return MPI_Finalize();
}
