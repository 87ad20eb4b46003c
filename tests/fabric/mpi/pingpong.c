/* For the benchmark: `pingpong BYTES ROUNDS` prints the microseconds that one MPI message takes. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int main(int argc, char **argv)
{
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    int len = atoi(argv[1]), rounds = atoi(argv[2]);
    char *out = memset(malloc(len), 1, len), *in = memset(malloc(len), 2, len);
    double start = 0;
    for (int round = -rounds / 5; round < rounds; round++) {
        if (round == 0)
            start = MPI_Wtime();
        if (rank == 0)
            MPI_Send(out, len, MPI_CHAR, 1, 0, MPI_COMM_WORLD);
        MPI_Recv(in, len, MPI_CHAR, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (rank == 1)
            MPI_Send(out, len, MPI_CHAR, 0, 0, MPI_COMM_WORLD);
    }
    if (rank == 0)
        printf("%.3f\n", (MPI_Wtime() - start) / rounds / 2 * 1e6);
    MPI_Finalize();
    return 0;
}
