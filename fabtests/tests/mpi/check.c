/* Checks, in a second or two, each part of a provider that an MPI library leans on. */

#include <mpi.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(condition)                                                                  \
	do {                                                                                \
		if (!(condition)) {                                                         \
			fprintf(stderr, "rank %d, line %d: %s\n", rank, __LINE__, #condition); \
			MPI_Abort(WORLD, 1);                                                \
		}                                                                           \
	} while (0)
#define WORLD MPI_COMM_WORLD

static int rank, ranks, next, previous;

/* Sizes on both sides of each change of protocol. */
static const int sizes[] = {0, 1, 200, 4096, 4097, 9000, 65536, 70001, 1 << 20, 1500007};
enum { SIZES = sizeof sizes / sizeof *sizes, LARGEST = 1500007 };

static unsigned char pattern(int seed, int index) { return seed * 31 + index * 7 + (index >> 8); }

static unsigned char *filled(int seed, int size)
{
	unsigned char *bytes = malloc(size + 1);
	for (int index = 0; index < size; index++)
		bytes[index] = pattern(seed, index);
	return bytes;
}

static int holds(const unsigned char *bytes, int seed, int size)
{
	for (int index = 0; index < size; index++)
		if (bytes[index] != pattern(seed, index))
			return 0;
	return 1;
}

/* All sizes are in flight at once under one tag, so they must arrive in order. */
static void ring(MPI_Comm comm, int expected)
{
	MPI_Request requests[2 * SIZES];
	unsigned char *out[SIZES], *in[SIZES];
	for (int step = 0; step < 2; step++) {
		for (int i = 0; i < SIZES; i++) {
			if (step == expected)
				MPI_Isend(out[i] = filled(rank + i, sizes[i]), sizes[i], MPI_BYTE, next, 5, comm, &requests[i]);
			else
				MPI_Irecv(in[i] = malloc(sizes[i] + 1), sizes[i], MPI_BYTE, previous, 5, comm, &requests[SIZES + i]);
		}
		MPI_Barrier(comm);
	}
	MPI_Waitall(2 * SIZES, requests, MPI_STATUSES_IGNORE);
	for (int i = 0; i < SIZES; i++) {
		REQUIRE(holds(in[i], previous + i, sizes[i]));
		free(in[i]), free(out[i]);
	}
}

static void wildcards_and_probes(void)
{
	MPI_Request request;
	MPI_Status status;
	MPI_Message message;
	int found, count, value;

	if (rank != 0)
		MPI_Ssend(&rank, 1, MPI_INT, 0, 100 + rank, WORLD);
	for (int i = 1; rank == 0 && i < ranks; i++) {
		MPI_Recv(&value, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
		REQUIRE(status.MPI_SOURCE == value && status.MPI_TAG == 100 + value);
	}
	MPI_Barrier(WORLD);

	MPI_Iprobe(MPI_ANY_SOURCE, 7, WORLD, &found, &status);
	REQUIRE(!found);
	for (int i = 0; i < SIZES; i += 3) {
		unsigned char *out = filled(rank, sizes[i]), *in = malloc(sizes[i] + 1);
		MPI_Isend(out, sizes[i], MPI_BYTE, next, 8, WORLD, &request);
		MPI_Mprobe(previous, 8, WORLD, &message, &status);
		MPI_Get_count(&status, MPI_BYTE, &count);
		REQUIRE(count == sizes[i]);
		MPI_Mrecv(in, count, MPI_BYTE, &message, &status);
		REQUIRE(holds(in, previous, count));
		MPI_Wait(&request, &status);
		free(in), free(out);
	}
}

static void cancellation(void)
{
	MPI_Request request;
	MPI_Status status;
	int cancelled, in;

	MPI_Irecv(&in, 1, MPI_INT, previous, 9, WORLD, &request);
	MPI_Cancel(&request);
	MPI_Wait(&request, &status);
	MPI_Test_cancelled(&status, &cancelled);
	REQUIRE(cancelled);
}

static void truncation(void)
{
	MPI_Request request;
	MPI_Status status;
	int class, out[8] = {0}, in[8] = {-1, -1, -1, -1, -1};

	MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
	MPI_Isend(out, 8, MPI_INT, next, 10, WORLD, &request);
	MPI_Error_class(MPI_Recv(in, 4, MPI_INT, previous, 10, WORLD, &status), &class);
	REQUIRE(class == MPI_ERR_TRUNCATE && in[4] == -1);
	MPI_Wait(&request, &status);
	MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

static void collectives(void)
{
	enum { EACH = 20000 };
	int sum;
	unsigned char *out = malloc(EACH * ranks), *in = malloc(EACH * ranks);
	for (int i = 0; i < EACH * ranks; i++)
		out[i] = pattern(rank * ranks + i / EACH, i % EACH);
	MPI_Alltoall(out, EACH, MPI_BYTE, in, EACH, MPI_BYTE, WORLD);
	for (int peer = 0; peer < ranks; peer++)
		REQUIRE(holds(in + peer * EACH, peer * ranks + rank, EACH));
	MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, WORLD);
	REQUIRE(sum == ranks * (ranks - 1) / 2);
	free(in), free(out);
}

static void puts_and_gets(void)
{
	MPI_Win window;
	unsigned char *memory = malloc(LARGEST), *in = malloc(LARGEST);
	MPI_Win_create(memory, LARGEST, 1, MPI_INFO_NULL, WORLD, &window);
	for (int i = 1; i < SIZES; i++) {
		unsigned char *out = filled(rank + i, sizes[i]);
		MPI_Win_fence(0, window);
		MPI_Put(out, sizes[i], MPI_BYTE, next, 0, sizes[i], MPI_BYTE, window);
		MPI_Win_fence(0, window);
		REQUIRE(holds(memory, previous + i, sizes[i]));
		MPI_Get(in, sizes[i], MPI_BYTE, next, 0, sizes[i], MPI_BYTE, window);
		MPI_Win_fence(0, window);
		REQUIRE(holds(in, rank + i, sizes[i]));
		free(out);
	}
	MPI_Win_free(&window);
	free(in), free(memory);
}

static void atomics(void)
{
	enum { ROUNDS = 10, TICKETS = 0, TOTAL = 1, OWNER = 2 };
	MPI_Win window;
	static long memory[3];
	long one = 1, nobody = 0, me = rank + 1, old, tickets = 0;

	MPI_Win_create(memory, sizeof memory, sizeof *memory, MPI_INFO_NULL, WORLD, &window);
	MPI_Win_lock_all(0, window);
	for (int round = 0; round < ROUNDS; round++) {
		MPI_Fetch_and_op(&one, &old, MPI_LONG, 0, TICKETS, MPI_SUM, window);
		MPI_Accumulate(&me, 1, MPI_LONG, 0, TOTAL, 1, MPI_LONG, MPI_SUM, window);
		MPI_Win_flush(0, window);
		tickets += old;
	}
	/* Open MPI 4.1 crashes, on any provider, when a rank does this to itself. */
	if (rank != 0)
		MPI_Compare_and_swap(&me, &nobody, &old, MPI_LONG, 0, OWNER, window);
	MPI_Win_unlock_all(window);
	MPI_Win_free(&window);

	long mine[2] = {tickets, rank != 0 && old == nobody}, all[2], issued = ROUNDS * ranks;
	MPI_Allreduce(mine, all, 2, MPI_LONG, MPI_SUM, WORLD);
	REQUIRE(all[0] == issued * (issued - 1) / 2 && all[1] == 1);
	REQUIRE(rank != 0 || memory[TOTAL] == ROUNDS * ranks * (ranks + 1) / 2);
}

static void *ring_thread(void *comm)
{
	ring(*(MPI_Comm *)comm, 1);
	return NULL;
}

static void threads(void)
{
	MPI_Comm comm;
	pthread_t thread;
	MPI_Comm_dup(WORLD, &comm);
	REQUIRE(pthread_create(&thread, NULL, ring_thread, &comm) == 0);
	ring(WORLD, 0);
	pthread_join(thread, NULL);
	MPI_Comm_free(&comm);
}

/* With the argument "threads", it asks for MPI_THREAD_MULTIPLE, and so the provider for FI_THREAD_SAFE. */
int main(int argc, char **argv)
{
	const char *mode = argc > 1 ? argv[1] : "";
	int wanted = strcmp(mode, "threads") == 0 ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, given;
	MPI_Init_thread(&argc, &argv, wanted, &given);
	MPI_Comm_rank(WORLD, &rank);
	MPI_Comm_size(WORLD, &ranks);
	next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
	REQUIRE(given >= wanted);

	ring(WORLD, 1);
	ring(WORLD, 0);
	wildcards_and_probes();
	cancellation();
	truncation();
	collectives();
	puts_and_gets();
	atomics();
	if (wanted == MPI_THREAD_MULTIPLE)
		threads();

	MPI_Finalize();
	if (rank == 0)
		puts("all checks passed");
	return 0;
}
