/* Solves Poisson's equation on a square in PETSc. The arguments are the points on a side, and how
 * many times. */
#include <petscksp.h>

int main(int argc, char **argv) {
  PetscCall(PetscInitialize(&argc, &argv, NULL, NULL));
  PetscInt side = atoi(argv[1]), points = side * side, first, end, iterations;
  PetscReal norm;
  Mat matrix;
  Vec x, b;
  KSP solver;
  PetscCall(MatCreateAIJ(PETSC_COMM_WORLD, PETSC_DECIDE, PETSC_DECIDE, points, points, 5, NULL, 4,
                         NULL, &matrix));
  PetscCall(MatGetOwnershipRange(matrix, &first, &end));
  for (PetscInt row = first; row < end; row++) {
    /* A negative column is left out. */
    PetscInt columns[] = {row, row - side, row + side < points ? row + side : -1,
                          row % side ? row - 1 : -1, (row + 1) % side ? row + 1 : -1};
    PetscScalar values[] = {4, -1, -1, -1, -1};
    PetscCall(MatSetValues(matrix, 1, &row, 5, columns, values, INSERT_VALUES));
  }
  PetscCall(MatAssemblyBegin(matrix, MAT_FINAL_ASSEMBLY));
  PetscCall(MatAssemblyEnd(matrix, MAT_FINAL_ASSEMBLY));
  PetscCall(MatCreateVecs(matrix, &x, &b));
  PetscCall(VecSet(b, 1));
  PetscCall(KSPCreate(PETSC_COMM_WORLD, &solver));
  PetscCall(KSPSetOperators(solver, matrix, matrix));
  PetscCall(KSPSetErrorIfNotConverged(solver, PETSC_TRUE));
  for (int solves = atoi(argv[2]); solves > 0; solves--) PetscCall(KSPSolve(solver, b, x));
  PetscCall(KSPGetIterationNumber(solver, &iterations));
  PetscCall(VecNorm(x, NORM_2, &norm));
  PetscCall(PetscPrintf(PETSC_COMM_WORLD, "solved in %d, norm %.17g\n", (int)iterations, norm));
  return PetscFinalize();
}
