//! The names that MPItrampoline looks up and XLA does not use. A missing one ends the process.

use std::ffi::c_int;

macro_rules! name {
    ($name:ident) => {
        concat!("MPIABI_", stringify!($name))
    };
    ($name:literal) => {
        concat!("MPIABI_", $name)
    };
}

/// Each has a value that the calls refuse.
macro_rules! constants {
    ($($name:tt)*) => {$(const _: () = {
        #[unsafe(export_name = name!($name))]
        static CONSTANT: isize = -1;
    };)*};
}

macro_rules! functions {
    ($($name:ident)*) => {$(const _: () = {
        #[unsafe(export_name = name!($name))]
        extern "C" fn function() -> c_int {
            refuse(stringify!($name))
        }
    };)*};
}

#[inline(never)]
fn refuse(name: &str) -> c_int {
    crate::errors::fail(format!("MPI_{name} is not one of the calls that collrs has for JAX"))
}

constants! {
    "2DOUBLE_PRECISION" "2INT" "2INTEGER" "2REAL" AINT ANY_SOURCE ANY_TAG APPNUM ARGVS_NULL
    ARGV_NULL BAND BOR BOTTOM BSEND_OVERHEAD BXOR CART CHAR CHARACTER COMBINER_CONTIGUOUS
    COMBINER_DARRAY COMBINER_DUP COMBINER_F90_COMPLEX COMBINER_F90_INTEGER COMBINER_F90_REAL
    COMBINER_HINDEXED COMBINER_HINDEXED_BLOCK COMBINER_HVECTOR COMBINER_INDEXED
    COMBINER_INDEXED_BLOCK COMBINER_NAMED COMBINER_RESIZED COMBINER_STRUCT COMBINER_SUBARRAY
    COMBINER_VECTOR COMM_DUP_FN COMM_NULL_COPY_FN COMM_NULL_DELETE_FN COMM_SELF COMM_TYPE_SHARED
    COMPLEX COMPLEX16 COMPLEX32 COMPLEX8 CONGRUENT CONVERSION_FN_NULL COUNT CXX_BOOL
    CXX_DOUBLE_COMPLEX CXX_FLOAT_COMPLEX CXX_LONG_DOUBLE_COMPLEX C_BOOL C_LONG_DOUBLE_COMPLEX
    DATATYPE_NULL DISPLACEMENT_CURRENT DISTRIBUTE_BLOCK DISTRIBUTE_CYCLIC DISTRIBUTE_DFLT_DARG
    DISTRIBUTE_NONE DIST_GRAPH DOUBLE_COMPLEX DOUBLE_INT DOUBLE_PRECISION DUP_FN ERRCODES_IGNORE
    ERRHANDLER_NULL ERRORS_ARE_FATAL ERRORS_RETURN ERR_ACCESS ERR_AMODE ERR_ARG ERR_ASSERT
    ERR_BAD_FILE ERR_BASE ERR_BUFFER ERR_COMM ERR_CONVERSION ERR_COUNT ERR_DIMS ERR_DISP
    ERR_DUP_DATAREP ERR_FILE ERR_FILE_EXISTS ERR_FILE_IN_USE ERR_GROUP ERR_INFO ERR_INFO_KEY
    ERR_INFO_NOKEY ERR_INFO_VALUE ERR_INTERN ERR_IN_STATUS ERR_IO ERR_KEYVAL ERR_LASTCODE
    ERR_LOCKTYPE ERR_NAME ERR_NOT_SAME ERR_NO_MEM ERR_NO_SPACE ERR_NO_SUCH_FILE ERR_OP ERR_OTHER
    ERR_PENDING ERR_PORT ERR_QUOTA ERR_RANK ERR_READ_ONLY ERR_REQUEST ERR_RMA_ATTACH
    ERR_RMA_CONFLICT ERR_RMA_FLAVOR ERR_RMA_RANGE ERR_RMA_SHARED ERR_RMA_SYNC ERR_ROOT ERR_SERVICE
    ERR_SIZE ERR_SPAWN ERR_TAG ERR_TOPOLOGY ERR_TRUNCATE ERR_TYPE ERR_UNKNOWN
    ERR_UNSUPPORTED_DATAREP ERR_UNSUPPORTED_OPERATION ERR_WIN FILE_NULL FLOAT_INT F_STATUSES_IGNORE
    F_STATUS_IGNORE GRAPH GROUP_EMPTY GROUP_NULL HOST IDENT INFO_ENV INFO_NULL INT INTEGER INTEGER1
    INTEGER2 INTEGER4 INTEGER8 IO KEYVAL_INVALID LAND LASTUSEDCODE LOCK_EXCLUSIVE LOCK_SHARED
    LOGICAL LONG LONG_DOUBLE LONG_DOUBLE_INT LONG_INT LONG_LONG LONG_LONG_INT LOR LXOR MAXLOC
    MESSAGE_NO_PROC MESSAGE_NULL MINLOC MODE_APPEND MODE_CREATE MODE_DELETE_ON_CLOSE MODE_EXCL
    MODE_NOCHECK MODE_NOPRECEDE MODE_NOPUT MODE_NOSTORE MODE_NOSUCCEED MODE_RDONLY MODE_RDWR
    MODE_SEQUENTIAL MODE_UNIQUE_OPEN MODE_WRONLY NO_OP NULL_COPY_FN NULL_DELETE_FN OFFSET OP_NULL
    ORDER_C ORDER_FORTRAN PACKED PROC_NULL REAL REAL16 REAL4 REAL8 REPLACE REQUEST_NULL ROOT
    SEEK_CUR SEEK_END SEEK_SET SHORT SHORT_INT SIGNED_CHAR SIMILAR STATUSES_IGNORE TAG_UB
    TYPECLASS_COMPLEX TYPECLASS_INTEGER TYPECLASS_REAL TYPE_DUP_FN TYPE_NULL_COPY_FN
    TYPE_NULL_DELETE_FN UNDEFINED UNEQUAL UNIVERSE_SIZE UNSIGNED UNSIGNED_CHAR UNSIGNED_LONG
    UNSIGNED_LONG_LONG UNSIGNED_SHORT UNWEIGHTED WCHAR WEIGHTS_EMPTY WIN_BASE WIN_CREATE_FLAVOR
    WIN_DISP_UNIT WIN_DUP_FN WIN_FLAVOR_ALLOCATE WIN_FLAVOR_CREATE WIN_FLAVOR_DYNAMIC
    WIN_FLAVOR_SHARED WIN_MODEL WIN_NULL WIN_NULL_COPY_FN WIN_NULL_DELETE_FN WIN_SEPARATE WIN_SIZE
    WIN_UNIFIED WTIME_IS_GLOBAL
}

functions! {
    Abort Accumulate Add_error_class Add_error_code Add_error_string Aint_add Aint_diff Allgatherv
    Alloc_mem Alltoall Alltoallv Alltoallw Barrier Bcast Bsend Bsend_init Buffer_attach
    Buffer_detach Cancel Cart_coords Cart_create Cart_get Cart_map Cart_rank Cart_shift Cart_sub
    Cartdim_get Close_port Comm_accept Comm_c2f Comm_call_errhandler Comm_compare Comm_connect
    Comm_create Comm_create_errhandler Comm_create_group Comm_create_keyval Comm_delete_attr
    Comm_disconnect Comm_dup Comm_dup_with_info Comm_f2c Comm_free_keyval Comm_get_attr
    Comm_get_errhandler Comm_get_info Comm_get_name Comm_get_parent Comm_group Comm_idup Comm_join
    Comm_remote_group Comm_remote_size Comm_set_attr Comm_set_errhandler Comm_set_info Comm_set_name
    Comm_spawn Comm_spawn_multiple Comm_split_type Comm_test_inter Compare_and_swap Dims_create
    Dist_graph_create Dist_graph_create_adjacent Dist_graph_neighbors Dist_graph_neighbors_count
    Errhandler_c2f Errhandler_f2c Errhandler_free Error_class Exscan Fetch_and_op File_c2f
    File_call_errhandler File_close File_create_errhandler File_delete File_f2c File_get_amode
    File_get_atomicity File_get_byte_offset File_get_errhandler File_get_group File_get_info
    File_get_position File_get_position_shared File_get_size File_get_type_extent File_get_view
    File_iread File_iread_all File_iread_at File_iread_at_all File_iread_shared File_iwrite
    File_iwrite_all File_iwrite_at File_iwrite_at_all File_iwrite_shared File_open File_preallocate
    File_read File_read_all File_read_all_begin File_read_all_end File_read_at File_read_at_all
    File_read_at_all_begin File_read_at_all_end File_read_ordered File_read_ordered_begin
    File_read_ordered_end File_read_shared File_seek File_seek_shared File_set_atomicity
    File_set_errhandler File_set_info File_set_size File_set_view File_sync File_write
    File_write_all File_write_all_begin File_write_all_end File_write_at File_write_at_all
    File_write_at_all_begin File_write_at_all_end File_write_ordered File_write_ordered_begin
    File_write_ordered_end File_write_shared Finalized Free_mem Gather Gatherv Get Get_accumulate
    Get_address Get_count Get_elements Get_elements_x Get_library_version Get_processor_name
    Get_version Graph_create Graph_get Graph_map Graph_neighbors Graph_neighbors_count Graphdims_get
    Grequest_complete Grequest_start Group_c2f Group_compare Group_difference Group_excl Group_f2c
    Group_free Group_incl Group_intersection Group_range_excl Group_range_incl Group_rank Group_size
    Group_translate_ranks Group_union Iallgather Iallgatherv Iallreduce Ialltoall Ialltoallv
    Ialltoallw Ibarrier Ibcast Ibsend Iexscan Igather Igatherv Improbe Imrecv Ineighbor_allgather
    Ineighbor_allgatherv Ineighbor_alltoall Ineighbor_alltoallv Ineighbor_alltoallw Info_c2f
    Info_create Info_delete Info_dup Info_f2c Info_free Info_get Info_get_nkeys Info_get_nthkey
    Info_get_valuelen Info_set Init Initialized Intercomm_create Intercomm_merge Iprobe Ireduce
    Ireduce_scatter Ireduce_scatter_block Irsend Iscan Iscatter Iscatterv Issend Lookup_name
    Message_c2f Message_f2c Mprobe Mrecv Neighbor_allgather Neighbor_allgatherv Neighbor_alltoall
    Neighbor_alltoallv Neighbor_alltoallw Op_c2f Op_commutative Op_create Op_f2c Op_free Open_port
    Pack Pack_external Pack_external_size Pack_size Probe Publish_name Put Query_thread Raccumulate
    Recv Recv_init Reduce Reduce_local Reduce_scatter_block Register_datarep Request_c2f Request_f2c
    Request_free Request_get_status Rget Rget_accumulate Rput Rsend Rsend_init Scan Scatter Scatterv
    Send Send_init Sendrecv_replace Ssend Ssend_init Start Startall Status_c2f Status_f2c
    Status_set_cancelled Status_set_elements Status_set_elements_x Test Test_cancelled Testall
    Testany Testsome Topo_test Type_c2f Type_commit Type_contiguous Type_create_darray
    Type_create_f90_complex Type_create_f90_integer Type_create_f90_real Type_create_hindexed
    Type_create_hindexed_block Type_create_hvector Type_create_indexed_block Type_create_keyval
    Type_create_resized Type_create_struct Type_create_subarray Type_delete_attr Type_dup Type_f2c
    Type_free Type_free_keyval Type_get_attr Type_get_contents Type_get_envelope Type_get_extent
    Type_get_extent_x Type_get_name Type_get_true_extent Type_get_true_extent_x Type_indexed
    Type_match_size Type_set_attr Type_set_name Type_size Type_size_x Type_struct Type_vector Unpack
    Unpack_external Unpublish_name Waitall Waitany Waitsome Win_allocate Win_allocate_shared
    Win_attach Win_c2f Win_call_errhandler Win_complete Win_create Win_create_dynamic
    Win_create_errhandler Win_create_keyval Win_delete_attr Win_detach Win_f2c Win_fence Win_flush
    Win_flush_all Win_flush_local Win_flush_local_all Win_free Win_free_keyval Win_get_attr
    Win_get_errhandler Win_get_group Win_get_info Win_get_name Win_lock Win_lock_all Win_post
    Win_set_attr Win_set_errhandler Win_set_info Win_set_name Win_shared_query Win_start Win_sync
    Win_test Win_unlock Win_unlock_all Win_wait Wtick Wtime
}
