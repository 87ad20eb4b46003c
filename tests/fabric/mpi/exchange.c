/*
 * An MPI program that knows nothing of vipl. Its ranks pass text round a ring, add numbers up and
 * put into each other's windows, and check every result. It goes on until the file `stop` exists,
 * and keeps the number of its rounds in the file `rounds`.
 */
#include <mpi.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { LONGEST = 300000 };

static void check(int is_right, const char *what, long round)
{
    if (is_right)
        return;
    fprintf(stderr, "%s is wrong in round %ld\n", what, round);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static void write_text(char *text, int len, int rank, long round)
{
    char line[64];
    int line_len = snprintf(line, sizeof line, "quarterly figures of rank %d, round %ld. ", rank, round);
    for (int i = 0; i < len; i++)
        text[i] = line[i % line_len];
}

int main(int argc, char **argv)
{
    static char out[LONGEST], in[LONGEST], expected[LONGEST];
    /* ofi_rxm sends these whole, in segments, and by an RDMA read. */
    const int lengths[] = {100, 50000, LONGEST};
    int rank, size, stop = 0;
    long round, mark = -1;
    MPI_Win window;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Win_create(&mark, sizeof mark, sizeof mark, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    int next = (rank + 1) % size, previous = (rank + size - 1) % size;

    for (round = 0; !stop; round++) {
        int len = lengths[round % 3];
        write_text(out, len, rank, round);
        write_text(expected, len, previous, round);
        MPI_Sendrecv(out, len, MPI_CHAR, next, 0, in, len, MPI_CHAR, previous, 0, MPI_COMM_WORLD,
                     MPI_STATUS_IGNORE);
        check(memcmp(in, expected, len) == 0, "the text", round);

        long own = round + rank, sum;
        MPI_Allreduce(&own, &sum, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
        check(sum == round * size + size * (size - 1) / 2, "the sum", round);

        MPI_Win_fence(0, window);
        MPI_Put(&own, 1, MPI_LONG, next, 0, 1, MPI_LONG, window);
        MPI_Win_fence(0, window);
        check(mark == round + previous, "the window", round);

        if (rank == 0) {
            FILE *file = fopen("rounds.new", "w");
            check(file && fprintf(file, "%ld\n", round) > 0 && fclose(file) == 0, "the file", round);
            rename("rounds.new", "rounds");
            stop = access("stop", F_OK) == 0;
        }
        MPI_Bcast(&stop, 1, MPI_INT, 0, MPI_COMM_WORLD);
    }
    MPI_Win_free(&window);
    MPI_Finalize();
    printf("rank %d was right in %ld rounds\n", rank, round);
    return 0;
}
